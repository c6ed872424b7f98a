"""Averages gradients through the store, in the background and in their own memory.

A round is `begin()`, `send()` for gradients as they appear, and `finish()`. A gradient leaves `.grad` when it
is sent, because a later backward pass would add to it unseen. It *lands* when somebody needs it or finds that
it has arrived: its deferred update runs, and the mean goes back into `.grad` unless that has been cleared.

Where the servers run the optimizer, what comes back is the new weights, and `.grad` stays empty.

Parameters are matched by name, so workers may produce their gradients in any order.
"""

from __future__ import annotations

import contextlib
import enum
import logging
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from kvserver.errors import Deadlock, WorkerLost
from kvstore.training import lazy
from kvstore.training.roll_call import RollCall

if TYPE_CHECKING:
    from kvstore import Handle, KVStore

logger = logging.getLogger("kvstore.training")

# Smaller gradients wait for company, since a call costs far more than their bytes do. The last batch of a
# round travels ahead of the first layer's gradient, which is why it is not larger: 2 ms at 500 Mbit.
BATCH_BYTES = 128 * 1024

# Applies what came back to parameters. One call serves all parameters that share it and have arrived.
Update = Callable[[list[Tensor], list[Tensor]], None]


def too_late(what: str) -> RuntimeError:
    return RuntimeError(
        f"with update_on_kvstore=True the servers update during backward(), which rules out {what}. "
        "Use the default mode, update_on_kvstore=False."
    )


class _Fate(enum.Enum):
    """What `.grad` is to hold once the mean has landed."""

    MEAN = enum.auto()
    ZEROS = enum.auto()
    NOTHING = enum.auto()


@dataclass(eq=False)
class _Flight:
    """One call to the store."""

    handle: Handle
    slots: list[Slot]
    outs: list[Tensor]


class Slot:
    """One parameter's place in the exchange. It is also the `lazy.Watcher` of that parameter."""

    def __init__(
        self, exchange: GradientExchange, name: str, parameter: Tensor, position: int, sparse: bool
    ) -> None:
        self.exchange = exchange
        self.name = name
        self.key = f"parameter {name}"
        self.parameter = parameter
        self.position = position
        self.size_bytes = parameter.nbytes
        self.priority = -1 - position
        self.sparse = sparse  # Whether the last gradient was.
        # A key is sparse or dense for good, so only a gradient known in advance to be sparse travels so.
        self.by_rows = sparse and parameter.is_contiguous() and parameter.numel() > 0
        self.round_key = f"rows of {name}" if self.by_rows else self.key
        self.updated_in: KVStore | None = None  # The scope whose optimizer updates it on the servers.
        # Seen in this order of dimensions, a channels-last gradient is contiguous and needs no copy.
        self.dimension_order = None if parameter.is_contiguous() else parameter.dim_order()
        # Whether reads pass through the guard. None: not known yet. False: each round waits for this mean.
        self.reads_are_seen: bool | None = None if lazy.can_guard(parameter) else False
        self.on_trial = False
        # From sending to landing:
        self.flight: _Flight | None = None
        self.gradient: Tensor | None = None
        self.fate = _Fate.MEAN
        self.update: Update | None = None
        # On the servers, from sending to `step()`:
        self.awaits_step = False
        self.early_weights: Tensor | None = None

    def on_wire(self, tensor: Tensor) -> Tensor:
        return tensor if self.dimension_order is None else tensor.permute(self.dimension_order)

    def off_wire(self, tensor: Tensor) -> Tensor:
        order = self.dimension_order
        return tensor if order is None else tensor.movedim(tuple(range(len(order))), order)

    def no_rows(self) -> Tensor:
        return self.parameter.new_empty(self.parameter.shape, layout=torch.sparse_coo)

    @property
    def can_defer(self) -> bool:
        return self.flight is not None and self.fate is _Fate.MEAN and self.update is None

    def defer(self, update: Update) -> None:
        """Run `update` when the mean has arrived, and before anything reads the parameter."""
        self.update = update
        self.adjust_guard()

    def adjust_guard(self) -> None:
        if self.update is not None or self.on_trial:
            guard = lazy.Guard.VALUE_AND_GRADIENT
        elif self.awaits_step or (self.flight is not None and self.reads_are_seen is not False):
            guard = lazy.Guard.GRADIENT
        else:
            guard = lazy.Guard.NOTHING
        lazy.set_guard(self.parameter, guard, self)

    def end_trial(self, reads_are_seen: bool | None) -> None:
        if self.on_trial:
            self.on_trial = False
            self.reads_are_seen = reads_are_seen
            self.adjust_guard()

    def before_value_read(self) -> None:
        self.end_trial(True)
        if self.update is not None:
            self.exchange.land([self])

    def before_gradient_read(self) -> None:
        if self.awaits_step:
            raise too_late(f"reading the gradient of {self.name!r}, as clipping and a GradScaler do")
        if self.flight is not None and self.fate is not _Fate.NOTHING:
            self.exchange.gradient_was_read = True
            self.exchange.land([self])

    def on_gradient_cleared(self, *, to_zeros: bool) -> None:
        if self.awaits_step:
            raise too_late(f"skipping step(), or replacing the gradient of {self.name!r} before it")
        if self.fate is not _Fate.NOTHING:
            self.fate = _Fate.ZEROS if to_zeros else _Fate.NOTHING

    def settle(self) -> None:
        self.end_trial(None)
        self.exchange.land([self])


class GradientExchange:
    """The rounds of one model's gradients. `kv` should be a scope that holds no other model."""

    def __init__(
        self,
        kv: KVStore,
        parameters: Mapping[str, Tensor],
        *,
        sparse: Collection[str] = (),
        prioritize: bool = True,
    ) -> None:
        """`sparse` names the parameters whose gradients are sparse. Only their touched rows travel."""
        self.kv = kv
        self.asynchronous = kv.type == "dist_async"
        self.slots = [
            Slot(self, name, parameter, position, name in sparse)
            for position, (name, parameter) in enumerate(parameters.items())
        ]
        self._names = list(parameters)
        self._prioritize = prioritize
        self._lock = threading.RLock()  # Any thread may read a parameter.
        self._arrived: deque[_Flight] = deque()  # Filled by the store's thread.
        self._roll_call: RollCall | None = None
        self._untried = list(self.slots)
        self._rounds = 0
        self._round_of_last_compile: int | None = None
        # Of the open round:
        self.gradient_was_read = False
        self._weight: float = 1
        self._due: dict[Slot, None] = {}  # Trained, and not yet sent. A dict, for its order.
        self._batch: list[Slot] = []
        self._batch_bytes = 0

    def begin(self, trained: Collection[Slot], weight: float = 1) -> None:
        """Open a round for `trained`, which must be the same on all workers, once the last one has landed."""
        self.land(self.slots)
        lazy.enlist(self)
        self._rounds += 1
        self.gradient_was_read = False
        self._weight = weight
        self._due = dict.fromkeys(trained)
        self._batch, self._batch_bytes = [], 0
        if not self.asynchronous:
            self._roll_call = RollCall(self.kv, self._names, [slot in self._due for slot in self.slots])

    def is_due(self, slot: Slot) -> bool:
        return slot in self._due

    def send(self, slot: Slot) -> None:
        """Send what `.grad` holds at `slot.priority`: now, or with the next batch if it is small."""
        del self._due[slot]
        if slot.size_bytes >= BATCH_BYTES:
            self._launch([slot])
            return
        self._batch.append(slot)
        self._batch_bytes += slot.size_bytes
        if self._batch_bytes >= BATCH_BYTES:
            self._launch_batch()

    def finish(self) -> None:
        """Send the rest. A parameter without a gradient counts as zeros. Does not wait."""
        for slot in sorted(self._due, key=lambda slot: -slot.priority):
            self.send(slot)
        self._launch_batch()

    def stand_in(self, weight: float) -> bool:
        """Take part in the others' next round without data. False if no worker had any."""
        self.land(self.slots)
        trained = [self.slots[position] for position in RollCall(self.kv, self._names, None).wait()]
        for kv, slots in self._by_store(trained).items():
            if keys := [slot.round_key for slot in slots if not slot.by_rows]:
                kv.push(keys, [None] * len(keys), op="mean", weight=weight)
        # The others may not have made a key of rows yet, and only an out tells the store what it is.
        # These calls wait for their rounds, so they come last.
        for handle in [
            (slot.updated_in or self.kv).pushpull(
                slot.round_key, None, slot.no_rows(), op="mean", weight=weight, async_op=True
            )
            for slot in trained
            if slot.by_rows
        ]:
            handle.wait()
        return bool(trained)

    def release_weights(self, slots: list[Slot], install: Update) -> None:
        """`step()` for slots that the servers update: `install` their weights, now or when they land."""
        with self._lock, lazy.unguarded():
            for slot in slots:
                weights, slot.early_weights, slot.awaits_step = slot.early_weights, None, False
                if weights is None:
                    slot.update = install
                else:
                    install([slot.parameter], [weights])
                slot.adjust_guard()

    @lazy.uncompiled
    def land(self, slots: Collection[Slot] = ()) -> None:
        """Wait until `slots` have landed. Whatever else has arrived lands with them."""
        with self._lock:
            awaited = dict.fromkeys(slot.flight for slot in slots if slot.flight is not None)
            if not all(flight.handle.is_completed() for flight in awaited):
                self._land_arrived([])  # Time that would be spent waiting anyway.
            self._land_arrived(list(awaited))

    def settle(self) -> None:
        """Finish all transfers and updates, and leave every parameter plain."""
        self.end_trials()
        self.land(self.slots)

    def begin_trials(self) -> None:
        """Guard each parameter that was never seen in use, with nothing at stake, to learn whether we would
        see it. One that gets its gradient while still on trial is read behind Python's back."""
        if self._untried:
            lazy.enlist(self)
            self._untried = [slot for slot in self._untried if slot.reads_are_seen is None]
            with lazy.unguarded():
                for slot in self._untried:
                    slot.on_trial = slot.parameter.requires_grad
                    slot.adjust_guard()

    def end_trials(self) -> None:
        for slot in self._untried:
            slot.end_trial(None)

    def before_compile(self) -> None:
        guarded = [slot for slot in self.slots if lazy.watcher_of(slot.parameter) is slot]
        if not guarded:
            return
        # A lone compilation may concern other code. If it is this model's, our guards make it recur.
        on_trial = any(slot.on_trial for slot in guarded)
        repeated = self._round_of_last_compile not in (None, self._rounds)
        self._round_of_last_compile = self._rounds
        self.settle()
        if on_trial or repeated:
            logger.warning(
                "compiled code takes its parameters all at once, so backward() waits for their gradients"
            )
            # Outside a trial, chance decides which gradients have landed and left their guards by now.
            for slot in guarded if on_trial else self.slots:
                slot.reads_are_seen = False

    def _launch_batch(self) -> None:
        batch, self._batch, self._batch_bytes = self._batch, [], 0
        if batch:
            # In the order of their keys, neighbours travel as one run.
            for slots in self._by_store(sorted(batch, key=lambda slot: slot.position)).values():
                self._launch(slots)

    def _by_store(self, slots: list[Slot]) -> dict[KVStore, list[Slot]]:
        groups: dict[KVStore, list[Slot]] = {}
        for slot in slots:
            groups.setdefault(slot.updated_in or self.kv, []).append(slot)
        return groups

    def _launch(self, slots: list[Slot]) -> None:
        values: list[Tensor | None] = []
        outs: list[Tensor] = []
        with self._lock, lazy.unguarded():
            for slot in slots:
                gradient = lazy.get_gradient(slot.parameter)
                if gradient is not None:
                    lazy.set_gradient(slot.parameter, None)
                    slot.sparse = gradient.is_sparse
                    if gradient.requires_grad:  # `create_graph=True`: the graph still needs these values.
                        gradient = gradient.detach().clone()
                if slot.by_rows:
                    slot.gradient = slot.no_rows()
                    outs.append(slot.gradient)
                    values.append(gradient)
                    continue
                if gradient is None:
                    slot.gradient = torch.empty_like(slot.parameter)
                else:
                    slot.gradient = gradient.to_dense() if slot.sparse else gradient
                outs.append(slot.on_wire(slot.gradient))
                values.append(None if gradient is None else outs[-1])
            priority = max(slot.priority for slot in slots) if self._prioritize else 0
            keys, servers = [slot.round_key for slot in slots], slots[0].updated_in
            handle = (servers or self.kv).pushpull(
                keys, values, outs, priority, op="mean", weight=self._weight, async_op=True
            )
            flight = _Flight(handle, slots, outs)
            for slot in slots:
                slot.flight, slot.awaits_step = flight, servers is not None
                slot.fate = _Fate.NOTHING if slot.awaits_step else _Fate.MEAN
                slot.adjust_guard()
        handle.add_done_callback(lambda _: self._arrived.append(flight))

    def _land_arrived(self, flights: list[_Flight]) -> None:
        while self._arrived:
            flights.append(self._arrived.popleft())
        flights = [flight for flight in dict.fromkeys(flights) if flight.slots]
        if not flights:
            return
        with contextlib.nullcontext() if self.asynchronous else _pointing_to_join():
            if self._roll_call is not None:
                self._roll_call.wait()
                self._roll_call = None
            for flight in flights:
                flight.handle.wait()
        with _outside_the_readers_modes():
            self._deliver(flights)

    def _deliver(self, flights: list[_Flight]) -> None:
        means: dict[Slot, Tensor | None] = {}
        updates: dict[Update, tuple[list[Tensor], list[Tensor]]] = {}
        for flight in flights:
            for slot, has_data in zip(flight.slots, flight.handle.has_data, strict=True):
                mean = slot.gradient
                if slot.updated_in is not None:
                    slot.early_weights = mean if slot.awaits_step else None
                elif not has_data:
                    mean = None
                elif mean is not None and slot.sparse != slot.by_rows:
                    mean = mean.to_sparse(1) if slot.sparse else mean.to_dense()
                means[slot] = mean
                if mean is not None and slot.update is not None:
                    parameters, gradients = updates.setdefault(slot.update, ([], []))
                    parameters.append(slot.parameter)
                    gradients.append(mean)
            # The store's thread may hold the handle a moment longer, which would pass for a kept gradient.
            flight.outs.clear()
            flight.slots = []
        try:
            for update, (parameters, gradients) in updates.items():
                update(parameters, gradients)
        finally:
            for slot, mean in means.items():
                if mean is not None and slot.fate is not _Fate.NOTHING:
                    if slot.fate is _Fate.ZEROS:
                        mean.zero_()
                    since = lazy.get_gradient(slot.parameter)  # From a backward pass that has just begun.
                    lazy.set_gradient(slot.parameter, mean if since is None else mean.add_(since))
                slot.flight = slot.gradient = slot.update = None
                slot.adjust_guard()


@contextlib.contextmanager
def _pointing_to_join() -> Iterator[None]:
    try:
        yield
    except (Deadlock, WorkerLost) as error:
        if "join()" not in str(error):
            error.args = (
                f"{error} If workers have different numbers of batches, train inside `model.join()`.",
            )
        raise


@contextlib.contextmanager
def _outside_the_readers_modes() -> Iterator[None]:
    """A read can come from anywhere, but an update must not be cast, traced, counted or differentiated."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch._C._DisableAutocast(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
    ):
        yield
