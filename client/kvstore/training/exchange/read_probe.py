"""Finds the parameters that are read outside Python, as by TorchScript or a CUDA graph.

No guard can make such a read wait, so the backward pass has to wait for their gradients instead.
"""

import logging

from kvstore.training import lazy
from kvstore.training.exchange.parameters.read_guard import Completer, ReadGuard
from kvstore.training.exchange.replica_checks.drift import DriftCheck

logger = logging.getLogger("kvstore.training")

# New shapes make code compile again in a few rounds. If it does so in every round, our guards cause it.
_RECOMPILES_MAX = 4


class ReadProbe:
    """Tests which parameters' reads the guards can see. It is the guards' `lazy.Owner`."""

    def __init__(self, guards: list[ReadGuard], exchange: Completer, drift: DriftCheck) -> None:
        self._drift = drift
        self._guards = guards
        self._exchange = exchange
        self._unprobed = list(guards)
        self._rounds = 0
        self._rounds_of_compiles: set[int] = set()

    def note_round(self) -> None:
        lazy.register_owner(self)
        self._rounds += 1

    def begin(self) -> None:
        """Guard each untested parameter, with no update pending, to learn whether its reads are seen.

        One that gets its gradient before any read was seen is read outside Python.
        """
        if self._unprobed:
            lazy.register_owner(self)
            self._unprobed = [guard for guard in self._unprobed if guard.reads_are_seen is None]
            with lazy.unguarded():
                for guard in self._unprobed:
                    guard.probing = guard.parameter.requires_grad
                    guard.adjust()

    def end(self) -> None:
        for guard in self._unprobed:
            guard.end_probe(None)

    def finish_pending(self) -> None:
        self.end()
        self._exchange.complete_transfers(guard.transfer for guard in self._guards)

    def before_compile(self) -> None:
        guarded = [guard for guard in self._guards if lazy.watcher_of(guard.parameter) is guard]
        # A model that has drifted raises at each use of its own. Other code is still to compile.
        if not guarded or self._drift.has_raised:
            return
        self._rounds_of_compiles.add(self._rounds)
        self.finish_pending()
        if self._rounds_of_compiles.issuperset(range(self._rounds - _RECOMPILES_MAX, self._rounds)):
            logger.warning(
                "code is compiled again at every step, which may be because it meets pending updates. So "
                "backward() waits for the gradients from now on."
            )
            for guard in self._guards:
                guard.reads_are_seen = False
