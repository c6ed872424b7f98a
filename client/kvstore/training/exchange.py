"""Averages gradients through the store, in the background and in their own memory.

A round is `begin()`, `send()` for gradients as they appear, and `finish()`. A gradient leaves `.grad` when it
is sent, because a later backward pass would add to it unseen. It *lands* when somebody needs it or finds that
it has arrived: its deferred update runs, and the mean goes back into `.grad` unless that has been cleared.

Where the servers run the optimizer, what comes back is the new weights, and `.grad` stays empty.

Parameters are matched by name, so workers may produce their gradients in any order.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from kvserver.errors import Deadlock
from kvstore.store import declare, on_one_host
from kvstore.training import aliases, lazy
from kvstore.training.drift import DriftCheck
from kvstore.training.roll_call import RollCall
from kvstore.training.slot import Fate, Flight, Slot, Update
from kvstore.training.streams import TrainingStreams
from kvstore.training.trials import Trials

if TYPE_CHECKING:
    from kvstore import KVStore

# Smaller gradients wait for company, since a call costs far more than their bytes do. The last batch of a
# round travels ahead of the first layer's gradient, which is why it is not larger: 2 ms at 500 Mbit.
BATCH_BYTES = 128 * 1024
# Without a network there is no link to keep busy, and each call wakes threads that take a core from training.
ONE_HOST_BATCH_BYTES = 8 * 1024 * 1024


class GradientExchange:
    """The rounds of one model's gradients. `kv` should be a scope that holds no other model."""

    def __init__(
        self,
        kv: KVStore,
        parameters: Mapping[str, Tensor],
        *,
        sparse: Collection[str] = (),
        prioritize: bool = True,
        compare_every: int | None = None,
    ) -> None:
        """`sparse` names the parameters whose gradients are sparse. Only their touched rows travel."""
        self.kv = kv
        self.asynchronous = kv.type == "dist_async"
        self.slots = [
            Slot(self, name, parameter, position, name in sparse)
            for position, (name, parameter) in enumerate(parameters.items())
        ]
        for slot, places in zip(self.slots, aliases.neighbours(parameters.values()), strict=True):
            slot.neighbours = [self.slots[place] for place in places]
        self.drift = DriftCheck(kv, compare_every)
        self.trials = Trials(self.slots, self.land)
        self.streams = TrainingStreams(parameters.values())
        self._undeclared = [slot for slot in self.slots if not slot.by_rows]
        """The servers hold nothing for a parameter that is frozen, or twice for one that they update."""
        self._names = list(parameters)
        self._prioritize = prioritize
        self._full_batch_bytes = ONE_HOST_BATCH_BYTES if on_one_host(kv) else BATCH_BYTES
        self._lock = threading.RLock()  # Any thread may read a parameter.
        self._arrived: deque[Flight] = deque()  # Filled by the store's thread.
        self._roll_call: RollCall | None = None
        # Of the open round:
        self.gradient_was_read = False
        self._weight: float = 1
        self._due: dict[Slot, None] = {}  # Trained, and not yet sent. A dict, for its order.
        self._batch: list[Slot] = []
        self._batch_bytes = 0

    def begin(self, trained: Collection[Slot], weight: float = 1) -> None:
        """Open a round for `trained`, which must be the same on all workers, once the last one has landed."""
        self.land(self.slots)
        self.trials.note_round()
        self.gradient_was_read = False
        self._weight = weight
        self._due = dict.fromkeys(trained)
        self._batch, self._batch_bytes = [], 0
        if new := [slot for slot in self._undeclared if slot in self._due and slot.updated_in is None]:
            with lazy.unguarded():
                declare(self.kv, {slot.key: slot.on_wire(slot.parameter.data) for slot in new})
            self._undeclared = sorted(set(self._undeclared).difference(new), key=lambda slot: slot.position)
        if not self.asynchronous:
            flags = [slot in self._due for slot in self.slots]
            self._roll_call = RollCall(self.kv, self._names, flags, self.drift.next_round(trained))

    def is_due(self, slot: Slot) -> bool:
        return slot in self._due

    def send(self, slot: Slot) -> None:
        """Send what `.grad` holds at `slot.priority`: now, or with the next batch if it is small."""
        del self._due[slot]
        if slot.size_bytes >= self._full_batch_bytes:
            self._launch([slot])
            return
        self._batch.append(slot)
        self._batch_bytes += slot.size_bytes
        if self._batch_bytes >= self._full_batch_bytes:
            self._launch_batch()

    def finish(self) -> None:
        """Send the rest. A parameter without a gradient counts as zeros. Does not wait."""
        for slot in sorted(self._due, key=lambda slot: -slot.priority):
            self.send(slot)
        self._launch_batch()

    def stand_in(self, weight: float) -> bool:
        """Take part in the others' next round without data. False if no worker had any."""
        self.land(self.slots)
        self.drift.next_round(())
        trained = [self.slots[position] for position in RollCall(self.kv, self._names, None, {}).wait()]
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
        self.trials.settle()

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
                gradient = lazy.GRAD.__get__(slot.parameter)
                if gradient is not None:
                    lazy.GRAD.__set__(slot.parameter, None)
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
            flight = Flight(handle, slots, outs)
            for slot in slots:
                slot.flight, slot.awaits_step = flight, servers is not None
                slot.fate = Fate.NOTHING if slot.awaits_step else Fate.MEAN
                slot.adjust_guard()
        handle.add_done_callback(lambda _: self._arrived.append(flight))

    def _land_arrived(self, flights: list[Flight]) -> None:
        while self._arrived:
            flights.append(self._arrived.popleft())
        flights = [flight for flight in dict.fromkeys(flights) if flight.slots]
        if not flights:
            return
        with contextlib.nullcontext() if self.asynchronous else _pointing_to_join():
            if self._roll_call is not None:
                self._roll_call.wait()
                self.drift.judge(self._roll_call.differing())
                self._roll_call = None
            for flight in flights:
                flight.handle.wait()
        with lazy.outside_the_readers_modes(), self.streams.entered():
            self._deliver(flights)

    def _deliver(self, flights: list[Flight]) -> None:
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
                if mean is not None and slot.fate is not Fate.NOTHING:
                    if slot.fate is Fate.ZEROS:
                        mean.zero_()
                    since = lazy.GRAD.__get__(slot.parameter)  # From a backward pass that has just begun.
                    lazy.GRAD.__set__(slot.parameter, mean if since is None else mean.add_(since))
                slot.flight = slot.gradient = slot.update = None
                slot.adjust_guard()


@contextlib.contextmanager
def _pointing_to_join() -> Iterator[None]:
    try:
        yield
    except Deadlock as error:
        error.args = (f"{error} If workers have different numbers of batches, train inside `model.join()`.",)
        raise
