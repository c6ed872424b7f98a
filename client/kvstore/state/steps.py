"""Counts a worker's steps. In an elastic job, ranks change and new workers enter between steps.

An optimizer's `step()` is not the end of the script's loop: a scheduler may step, a loss be averaged or a
timer be checked after it. A new worker starts at the top of the loop, and would miss all that. So the ranks
change in `stepped`, but the state is sent in the next step's `begin`. Until the new worker reaches that
`begin` too, it is in solo mode: its calls act as in a job of one worker.
"""

import logging
import threading
from typing import Any

from kvserver.errors import KVStoreError
from kvstore.ops.scopes import Scopes
from kvstore.ops.stored.calls import wait_for_rounds
from kvstore.state import newcomer_handover as handover
from kvstore.state.registry import Registry

logger = logging.getLogger("kvstore")

# An optimizer that stays idle for this many steps of the others counts as unused, and is no longer waited
# for.
_IDLE_STEPS_MAX = 32


class Steps:
    def __init__(self, scopes: Scopes, registry: Registry) -> None:
        self._scopes = scopes
        self._registry = registry
        self._engine = engine = scopes.engine
        assert engine.worker.start is not None
        self.entered = not engine.worker.start.late
        self.withdrawn = False
        self.in_lockstep = False
        """Something, such as an `ElasticSampler`, needs all workers to take the same steps."""
        self._numbers: dict[int, int] = {}
        """Each optimizer's index in order of creation, by its `id`."""
        self._idle: list[int] = []
        self._done: set[int] = set()
        self._older = 0
        """How many optimizers there were when they last ended a step."""
        self._passed_over: list[int] = []
        """The older ones that a new optimizer's first step did not wait for."""
        self._explicit = False
        """Whether the script calls `next_step`, in which case the optimizers do not end steps."""
        self._between = False
        """Whether a step has ended and the next has not begun."""
        self._lock = threading.RLock()

    @property
    def members(self) -> tuple[int, ...]:
        """The workers' permanent ids, by rank."""
        return self._engine.worker.roster.members

    def attach(self, optimizer: object) -> None:
        self._numbers[id(optimizer)] = len(self._idle)
        self._idle.append(0)

    def stepped(self, optimizer: object) -> None:
        """Record an optimizer's step. The step ends once all optimizers in use have stepped, as in a GAN."""
        number = self._numbers[id(optimizer)]
        self._idle = [0 if other == number else idle + 1 for other, idle in enumerate(self._idle)]
        if number in self._passed_over and not self._done:
            # It is in use after all, and belongs to the step that has ended.
            self._passed_over.remove(number)
            return
        self._done.add(number)
        # A new optimizer may begin a second training, in which the older ones take no part.
        older = range(self._older if number >= self._older else 0)
        self._passed_over = [other for other in older if other not in self._done]
        for other in self._passed_over:
            self._idle[other] = _IDLE_STEPS_MAX
        in_use = {other for other, idle in enumerate(self._idle) if idle < _IDLE_STEPS_MAX}
        if not self._explicit and in_use <= self._done:
            self._done.clear()
            self._older = len(self._idle)
            self._end()

    def count(self) -> None:
        """Count a step that ends without a boundary, since the workers do not wait for each other."""
        if not self._explicit:
            self._engine.end_step()

    def next_step(self) -> None:
        # An optimizer may just have ended this step, not knowing that the script would.
        already = self._between and not self._explicit and self._engine.worker.solo is None
        self._explicit = True
        # Only a save needs to know, and using the core wakes the background thread.
        if (start := self._engine.worker.start) and start.durable:
            with self._engine.core() as worker:
                worker.note_step_end()
        if not already:
            self._end()
        self.begin()

    def begin(self) -> None:
        """Call it before a step changes or sends anything. Only the first call after a boundary does work."""
        self.require_entry()
        self.require_loaded()
        if not self._between:
            return
        with self._lock:
            between, self._between = self._between, False
            worker = self._engine.worker
            if not between or self.withdrawn:
                return
            if worker.solo:
                with self._engine.core():
                    worker.set_solo(False)
            elif worker.roster.has_newcomers:
                self._hand_over()

    def require_entry(self) -> None:
        if not self.entered:
            raise KVStoreError(
                "this worker joined an elastic job that was running. Call kv.enter() after building and "
                "registering the state, and before training."
            )

    def require_loaded(self) -> None:
        self._registry.check_loaded()

    def enter(self) -> None:
        if self.entered:
            return
        engine = self._engine
        try:
            self._reach_boundary()
            received = handover.transfer(self._scopes, [], self._resume())
            with engine.core() as worker:
                worker.set_solo(True)
            self.entered = True
            self._load(handover.load(self._scopes, self._registry, received))
        except BaseException as error:
            # The other workers now wait for this one, so tell them even if the script catches the error.
            engine.abort(error)
            raise
        self._between = True
        if self._explicit:
            self.begin()

    def withdraw(self) -> None:
        """Leave the job now. The script's remaining calls act as in a job of one worker."""
        self._wait_for_transfers()
        with self._engine.core() as worker:
            worker.leave()
            worker.set_solo(True)
        self.withdrawn = True

    def _end(self) -> None:
        self.begin()
        engine = self._engine
        if engine.worker.elastic and not self.withdrawn:
            self._reach_boundary()
        engine.end_step()
        self._between = True

    def _reach_boundary(self) -> None:
        self._engine.run(lambda worker: worker.step())
        if (roster := self._engine.worker.roster).change_text and roster.rank == 0:
            logger.warning("%s. The job goes on with %d workers.", roster.change_text, len(roster.members))

    def _hand_over(self) -> None:
        optimizers = {"idle": self._idle, "older": self._older, "passed_over": self._passed_over}
        own = {"step": self._engine.step, "explicit": self._explicit, **optimizers}
        trees = handover.collect(self._scopes, self._registry, own)
        self._wait_for_transfers()
        if newcomers := self._resume():
            handover.transfer(self._scopes, trees, newcomers)

    def _load(self, state: dict[str, Any]) -> None:
        self._engine.step, self._explicit = state["step"], state["explicit"]
        self._idle[: len(state["idle"])] = state["idle"]
        self._older, self._passed_over = state["older"], list(state["passed_over"])

    def _wait_for_transfers(self) -> None:
        with self._engine.core() as worker:
            keys = [key for keys in worker.keys.values() for key in keys.values()]
        wait_for_rounds(self._engine, keys)
        self._engine.wait_all(())

    def _resume(self) -> tuple[int, ...]:
        newcomers: tuple[int, ...] = self._engine.run(lambda worker: worker.resume())
        self._engine.worker.check()
        return newcomers
