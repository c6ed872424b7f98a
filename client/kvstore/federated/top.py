"""`TopAggregator`: owns the model, numbers the rounds, and decides when all stop."""

import contextlib
import logging
import math
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from kvserver.deadline import Deadline
from kvserver.errors import Mismatch
from kvserver.limits import HEARTBEAT_TIMEOUT_S, TIMEOUT_S, WORKERS_MAX
from kvstore.checks import checked_count, checked_weight
from kvstore.federated.downlink import Downlink
from kvstore.federated.local_model import LocalModel
from kvstore.federated.protocol import JOIN_TIMEOUT_S, JoinOptions, RoundReport
from kvstore.federated.tasklets import Composer, Loop, Tasklet
from kvstore.federated.top_optimizer import ServerOptimizer
from kvstore.store import KVStore, Stateful, create
from kvstore.training.stop_timer import StopTimer

logger = logging.getLogger("kvstore")

# The pause after a round without samples, which would otherwise take no time.
_IDLE_S = 0.5


class TopAggregator:
    """Override `evaluate`, and call `run`.

    Args:
        model: The first global model. It is updated in place after each round.
        bind: Where middle aggregators, or trainers, find this one.
        sites: How many of those to wait for before the first round. They may join or leave later.
        rounds: Stop after this many, those of the checkpoint included.
        optimizer: What to apply to the averaged change, in place of plain averaging: a server optimizer as
            `{"type": "adam", "lr": 0.01}` or a torch instance, or the type "block_momentum".
        checkpoint: A directory to resume from, if it has a checkpoint, and to save to after each round.
        stop_time_hours, on_sigterm: For the `StopTimer`, which is asked before each round.
        join_timeout: Begin without the missing sites this many seconds after the first one has joined.
        round_timeout, compression, token, encrypt, data_port, advertise, timeout, heartbeat_timeout: As for
            `MiddleAggregator`.
    """

    timer: StopTimer
    _own: KVStore

    def __init__(
        self,
        model: nn.Module,
        bind: str,
        sites: int,
        rounds: int | None = None,
        *,
        optimizer: Any = None,
        checkpoint: str | os.PathLike[str] | None = None,
        stop_time_hours: float | None = None,
        on_sigterm: bool = False,
        join_timeout: float = JOIN_TIMEOUT_S,
        round_timeout: float | None = None,
        compression: Mapping[str, Any] | None = None,
        token: str | None = None,
        encrypt: bool | None = None,
        data_port: int = 0,
        advertise: str | None = None,
        timeout: float = TIMEOUT_S,
        heartbeat_timeout: float = HEARTBEAT_TIMEOUT_S,
    ) -> None:
        if not 0 < (sites := checked_count("sites", sites)) < WORKERS_MAX:
            raise Mismatch(f"sites must be from 1 to {WORKERS_MAX - 1}, not {sites}")
        self.model = model
        self.sites = sites
        self.rounds = None if rounds is None else checked_count("rounds", rounds)
        self.checkpoint = checkpoint
        self.join_timeout = checked_weight(join_timeout, "join_timeout")
        self.round = 0
        """How many rounds are complete."""
        self.sample_count = 0.0
        """The samples of all trainers in the last round."""
        self.done = False
        """Set it, as in `evaluate`, to stop all tiers."""
        self.still_open = False
        """Whether every site was empty, and the round is to be offered again."""
        self._opened_s = 0.0
        self._local = LocalModel.of(model)
        self._optimizer = ServerOptimizer(optimizer)
        if stop_time_hours not in (None, math.inf):
            checked_weight(stop_time_hours, "stop_time_hours")
        self._time_limit = stop_time_hours, on_sigterm
        self._states: dict[str, Stateful] = {}
        self._access = JoinOptions.checked(token, timeout, heartbeat_timeout)
        self._below = Downlink(
            bind,
            self._access,
            top=True,
            round_timeout=round_timeout,
            compression=compression,
            encrypt=encrypt,
            data_port=data_port,
            advertise=advertise,
        )

    def compose(self) -> Composer:
        with Composer() as composer:
            steps = self.load, self.wait_for_sites, self.open_round, self.gather, self.update, self.save
            load, wait_for_sites, open_round, gather, update, save = map(Tasklet, steps)
            evaluate = Tasklet(lambda: self.evaluate(self.round), "evaluate")
            gather.set_continue_fn(lambda: self.still_open)
            rounds = Loop(lambda: self.done)(open_round >> gather >> update >> save >> evaluate)
            load >> wait_for_sites >> rounds >> Tasklet(self.finish)
        return composer

    def register_state(self, name: str, obj: Stateful) -> None:
        """Before `run`: have the checkpoint hold `obj.state_dict()` too."""
        self._states[name] = obj

    def listen(self) -> str:
        """Open the port if it is not open yet. Return the address, with the real port if 0 was given."""
        return self._below.listen()

    def run(self) -> None:
        """Hold rounds until `rounds`, the timer or `done` ends them, and stop every tier."""
        # Checkpoints and the timer involve every worker of their store, so they get a local store.
        with create("local") as self._own, self._below:
            hours, on_sigterm = self._time_limit
            with contextlib.closing(StopTimer(self._own, hours, on_sigterm=on_sigterm)) as self.timer:
                self.listen()
                self.compose().run()

    def load(self) -> None:
        """Resume from the checkpoint, if there is one, and put the model on the server."""
        self._own.register_state("model", self.model)
        self._own.register_state("optimizer", self._optimizer)
        for name, obj in self._states.items():
            self._own.scope("user").register_state(name, obj)
        if self.checkpoint is not None and (extra := self._own.load_checkpoint(self.checkpoint, True)):
            self.round = extra["round"]
            logger.info("resumed from %s after round %d", self.checkpoint, self.round)
        self._below.serve(self._local)
        self._optimizer.start(self._below.shared)

    def wait_for_sites(self) -> None:
        """Wait for the sites before the first round. This does not count as training time."""

        def terminated() -> bool:
            return self.timer.should_stop() and self.timer.terminated

        trained = self.timer.state_dict()
        self._admit_one(terminated)
        if (present := self._below.admit(self.sites, self.join_timeout, terminated)) < self.sites:
            logger.warning("beginning with %d of %d sites", present, self.sites)
        self.timer.load_state_dict(trained)

    def open_round(self) -> None:
        """Unless it is time to stop, hand the model to the sites that are present."""
        self.done = (self.rounds is not None and self.round >= self.rounds) or self.timer.should_stop()
        if self.done or not self._admit_one(self.timer.should_stop):
            self.done = True
            return
        if not self.still_open:
            self._opened_s = time.monotonic()
        self._below.announce(self.round + 1, optimizer=self._optimizer.read())

    def gather(self) -> None:
        """Wait for the sites' reports.

        Empty sites answer at once. If all are empty, the round stays open for their `join_timeout`. It is
        announced repeatedly, so that the first trainer to join any site can start without waiting for the
        other sites.
        """
        self.sample_count, wait_s, _ = self._below.collect() or RoundReport(0)
        self.still_open = not self.sample_count and time.monotonic() - self._opened_s < wait_s
        if not self.sample_count:
            time.sleep(_IDLE_S)

    def update(self) -> None:
        """Have the server apply the averaged change, and put the outcome into `model`."""
        if self.sample_count:
            self.sample_count = self._below.average()
        self.round += 1
        if not self.sample_count:
            logger.warning("round %d had no samples, and leaves the model as it was", self.round)

    def save(self) -> None:
        if self.checkpoint is not None:
            self._own.save_checkpoint(self.checkpoint, extra={"round": self.round})

    def evaluate(self, round: int) -> None:
        """Called after each round, counted from 1. Changes to `model` do not affect training."""

    def finish(self) -> None:
        """Hand out the last model, and stop every tier."""
        self._below.finish()

    def _admit_one(self, give_up: Callable[[], bool]) -> bool:
        """Admit new sites, and wait for one if there are none. Return False if `give_up` ended the wait."""
        deadline = Deadline(self._access.timeout_s)
        deadline.poll(lambda: self._below.admit() or give_up() or None, lambda: f"a site at {self.listen()}")
        return bool(self._below.members)
