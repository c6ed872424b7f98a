"""What lets the examples stop in time, save, go on when they are started again, and join an elastic job."""

import argparse
from collections.abc import Iterator
from typing import Any

import kvstore


def add_arguments(parser: argparse.ArgumentParser, *, by_steps: bool = True) -> None:
    parser.add_argument(
        "--checkpoint",
        metavar="DIR",
        help="a directory or URL to resume from, and to save to regularly and when the run stops",
    )
    if by_steps:
        parser.add_argument(
            "--checkpoint-every",
            type=int,
            default=100,
            metavar="STEPS",
            help="how often to save on the way; 0 for never (default: %(default)s)",
        )
    parser.add_argument(
        "--stop-time-hours",
        "--stop-time-hr",
        type=hours,
        default=0,
        metavar="HOURS",
        help="stop after this much training, earlier runs included (default: no limit)",
    )


def hours(text: str) -> float:
    if not float(text) >= 0:
        raise argparse.ArgumentTypeError(f"must be 0 or more, got {text}")
    return float(text)


class Run:
    """Loads the checkpoint, or a running job's state. Make it once the model and the optimizer exist.

    kvstore's wrappers register themselves. Pass whatever else has a `state_dict` by name.
    """

    def __init__(self, kv: kvstore.KVStore, arguments: argparse.Namespace, **states: Any) -> None:
        self._kv = kv
        self._path: str | None = arguments.checkpoint
        self._every: int = arguments.checkpoint_every
        for name, state in states.items():
            kv.register_state(name, state)
        on_sigterm = self._path is not None or kv.elastic
        self._timer = kvstore.StopTimer(kv, arguments.stop_time_hours, on_sigterm=on_sigterm)
        self.steps_done = 0
        kv.register_state("run", self)
        if self._path:
            kv.load_checkpoint(self._path, missing_ok=True)
        kv.enter()
        if self.steps_done:
            self._say(f"resumed from {self._path} after step {self.steps_done}")

    def state_dict(self) -> dict[str, int]:
        return {"steps_done": self.steps_done}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.steps_done = state["steps_done"]

    def steps(self, total: int) -> Iterator[int]:
        """The numbers, from 0, of the steps that remain. It ends early, on all workers, when time is up."""
        first, stop = self.steps_done, self._timer.expired
        while self.steps_done < total and not stop:
            yield self.steps_done
            self.steps_done += 1
            stop = self._timer.should_stop()
            if self.steps_done < total and not stop:
                if self._path and self._every > 0 and self.steps_done % self._every == 0:
                    self._kv.save_checkpoint(self._path)
                self._kv.next_step()  # In an elastic job, a newcomer starts from here.
        if self.steps_done < total:
            reason = "SIGTERM" if self._timer.terminated else "the time limit"
            self._say(f"stopped by {reason} after step {self.steps_done} of {total}")
        if self._path and self.steps_done > first:
            self._kv.save_checkpoint(self._path)
            self._say(f"saved to {self._path}")
        self._timer.close()

    def _say(self, text: str) -> None:
        if self._kv.is_main:
            print(text, flush=True)
