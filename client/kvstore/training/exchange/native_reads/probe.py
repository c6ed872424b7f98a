"""Finds the parameters that are read outside Python, by C++ or by compiled code.

No guard can make such a read wait, so the backward pass has to wait for their gradients instead.
"""

import logging

from kvstore.training import lazy
from kvstore.training.exchange.native_reads.compiled_blocks import CompiledBlocks
from kvstore.training.exchange.parameters.read_guard import Completer, ReadGuard
from kvstore.training.exchange.replica_checks.drift import DriftCheck

logger = logging.getLogger("kvstore.training")

# New shapes make a block compile again in a few rounds. If it does so in every round, our guards cause it.
_BLOCK_RECOMPILES_MAX = 4


class ReadProbe:
    """Tests which parameters' reads the guards can see. It is the guards' `lazy.Owner`."""

    def __init__(
        self, guards: list[ReadGuard], exchange: Completer, blocks: CompiledBlocks | None, drift: DriftCheck
    ) -> None:
        self._drift = drift
        self._blocks = blocks
        self._guards = guards
        self._exchange = exchange
        self._unprobed = list(guards)
        self._rounds = 0
        self._round_of_last_compile: int | None = None
        self._rounds_of_block_compiles: set[int] = set()

    def note_round(self) -> None:
        lazy.register_owner(self)
        self._rounds += 1

    def begin(self) -> None:
        """Guard each untested parameter, with no update pending, to learn whether its reads are seen.

        One that gets its gradient before any read was seen is read outside Python.
        """
        if self._blocks is not None and not self._rounds:
            self._blocks.find()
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

    def close(self) -> None:
        self.end()
        if self._blocks is not None:
            self._blocks.remove()
            self._blocks = None

    def finish_pending(self) -> None:
        self.end()
        self._exchange.complete_transfers(guard.transfer for guard in self._guards)

    def before_compile(self) -> None:
        guarded = [guard for guard in self._guards if lazy.watcher_of(guard.parameter) is guard]
        # A model that has drifted raises at each use of its own. Other code is still to compile.
        if not guarded or self._drift.has_raised:
            return
        if self._blocks is not None and self._blocks.is_compiling_one():
            self._rounds_of_block_compiles.add(self._rounds)
            recent = range(self._rounds - _BLOCK_RECOMPILES_MAX, self._rounds)
            probing, repeated = False, self._rounds_of_block_compiles.issuperset(recent)
        else:
            # A single compilation may be of other code. If it is of this model, our guards make it repeat.
            probing = any(guard.probing for guard in guarded)
            repeated = self._round_of_last_compile not in (None, self._rounds)
            self._round_of_last_compile = self._rounds
        self.finish_pending()
        if probing or repeated:
            logger.warning(
                "compiled code takes its parameters all at once, so backward() waits for their gradients. "
                "Compile the model block by block to keep the overlap."
            )
            # When not probing, which parameters are still guarded depends on timing, so mark them all.
            for guard in guarded if probing else self._guards:
                guard.reads_are_seen = False
