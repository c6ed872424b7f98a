"""`StopTimer`: ends training at one step on all workers, after a time or on SIGTERM."""

import math
import os
import signal
import threading
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from kvserver.errors import Mismatch
from kvstore.checks import checked_weight
from kvstore.store import KVStore, lowlevel

_NAME = "stop_timer"
_SIGNALS_APART_S = 0.1


class StopTimer:
    """Limits the total training time, including that of earlier runs resumed from checkpoints.

    It registers itself with `kv` as the state "stop_timer", so make it before `load_checkpoint`.

    Args:
        hours: 0 or None: no limit.
        on_sigterm: Until `close`, SIGTERM or SIGUSR1 to any worker stops training on all workers, instead of
            ending the process. In an elastic job only the signalled workers stop. If others keep training,
            the signalled ones have left the job, and their `save_checkpoint` does nothing.
    """

    def __init__(self, kv: KVStore, hours: float | None = None, *, on_sigterm: bool = False) -> None:
        unlimited = hours is None or hours == math.inf
        self._limit_s = math.inf if unlimited else 3600 * checked_weight(hours, "hours") or math.inf
        if on_sigterm and threading.current_thread() is not threading.main_thread():
            raise Mismatch("on_sigterm=True needs the main thread: Python handles signals nowhere else")
        self._kv = kv.scope(_NAME)
        self._asks = bool(on_sigterm) or self._limit_s < math.inf
        self._signalled = self._terminated = False
        self._pid = os.getpid()
        self.load_state_dict({})
        kv.register_state(_NAME, self, per_rank=False)
        numbers = [signal.SIGTERM] * bool(on_sigterm)
        # Slurm's --signal=USR1 would end the process, so handle it too, unless the script already does.
        numbers += [signal.SIGUSR1] * (
            bool(on_sigterm) and signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
        )
        self._previous = {number: signal.signal(number, self._note_signal) for number in numbers}

    @property
    def elapsed(self) -> float:
        """Seconds trained: the loaded state's time, plus the time since loading or creating the timer."""
        return time.monotonic() - self._zero_s

    @property
    def expired(self) -> bool:
        """Whether the limit had passed at the last load or `should_stop`. It is the same on all workers."""
        return self._expired

    @property
    def terminated(self) -> bool:
        """Whether `should_stop` has seen a SIGTERM."""
        return self._terminated

    def should_stop(self) -> bool:
        """Whether any worker is past the limit or has had SIGTERM. All workers call it, after each step.

        It waits for the other workers' calls, but never for gradients. With no limit and no `on_sigterm` it
        returns at once.
        """
        if not self._asks:
            return False
        elapsed_s, expired, terminated, unsignalled = self._vote()
        if self._kv.elastic and terminated and unsignalled and not expired:
            # A launcher signals its workers one by one. Wait and vote again, so that they stop together.
            time.sleep(_SIGNALS_APART_S)
            signalled = self._signalled
            elapsed_s, expired, terminated, unsignalled = self._vote()
            if unsignalled and not expired:
                terminated = signalled
                if signalled:
                    lowlevel.job(self._kv).steps.withdraw()
        # A checkpoint holds the main worker's time, which must be past the limit if anyone's was.
        self._zero_s -= max(0.0, elapsed_s - self.elapsed)
        self._expired, self._terminated = bool(expired), bool(terminated)
        return self._expired or self._terminated

    def state_dict(self) -> dict[str, float]:
        return {"elapsed": self.elapsed}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """An empty state means that no time has been spent."""
        elapsed_s = checked_weight(state.get("elapsed", 0), "the time elapsed")
        self._zero_s = time.monotonic() - elapsed_s
        self._expired = elapsed_s >= self._limit_s

    def close(self) -> None:
        """Restore the previous signal handlers."""
        lowlevel.job(self._kv).note_stopping(False)
        for number, previous in self._previous.items():
            if signal.getsignal(number) == self._note_signal:
                signal.signal(number, previous or signal.SIG_DFL)

    def _vote(self) -> list[float]:
        elapsed_s, signalled = self.elapsed, self._signalled
        votes = np.array([elapsed_s, elapsed_s >= self._limit_s, signalled, not signalled], np.float64)
        outcome: list[float] = self._kv.all_reduce(votes, op="max").tolist()
        return outcome

    def _note_signal(self, number: int, frame: object) -> None:
        self._signalled = True
        lowlevel.job(self._kv).note_stopping(True)
        if os.getpid() != self._pid and number == signal.SIGTERM:
            # A forked child inherits the handler but never calls `should_stop`, so SIGTERM must end it.
            self.close()
            signal.raise_signal(number)
