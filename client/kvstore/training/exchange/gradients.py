"""Averages gradients through the store, in the background and in their own memory.

A round is `begin()`, `send()` for gradients as they appear, and `finish()`. A gradient is taken out of
`.grad` when it is sent, because a later backward pass would add to it unnoticed. Its transfer is *completed*
when something needs the result or finds that it has arrived: the deferred update runs, and the mean goes back
into `.grad` unless that has been cleared.

Where the servers run the optimizer, what comes back is the new weights, and `.grad` stays empty. The servers
apply a gradient at once, so if the script may clip or unscale, those gradients are *held* until `step()`.

Parameters are matched by name, so workers may produce their gradients in any order.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from kvserver.errors import Deadlock
from kvstore.store import KVStore
from kvstore.training import lazy
from kvstore.training.exchange.compiled_blocks import CompiledBlocks
from kvstore.training.exchange.drift_check import DriftCheck
from kvstore.training.exchange.embedding_rows import EmbeddingRows
from kvstore.training.exchange.gradient_calls import deliver, send_rows, send_whole, take_gradient
from kvstore.training.exchange.gradient_transfer import FinalGrad, GradientTransfer, PendingCall, Update
from kvstore.training.exchange.parameter_slot import Slot
from kvstore.training.exchange.read_probe import ReadProbe
from kvstore.training.exchange.replica_check import ReplicaCheck
from kvstore.training.exchange.scaling import GradientScaling
from kvstore.training.lazy import aliases
from kvstore.training.lazy.cuda_streams import TrainingStreams

# Gradients below this size are batched, since a call costs far more than their bytes do. It is kept small
# because a round's last batch delays the first layer's gradient: by 2 ms at 500 Mbit.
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
        embeddings: Collection[str] = (),
        blocks: CompiledBlocks | None = None,
        prioritize: bool = True,
        compare_every: int | None = None,
    ) -> None:
        """`sparse` names the parameters whose gradients are sparse, and `embeddings` those of dense lookups.

        Only the touched rows of the former travel, and of the latter where that is smaller.
        """
        self.kv = kv
        self.asynchronous = kv.type == "dist_async"
        self.slots = [
            Slot(self, name, parameter, position, name in sparse)
            for position, (name, parameter) in enumerate(parameters.items())
        ]
        for slot, places in zip(self.slots, aliases.neighbours(parameters.values()), strict=True):
            slot.guard.neighbours = [self.slots[place].guard for place in places]
        self.drift = DriftCheck(kv, compare_every)
        self.read_probe = ReadProbe([slot.guard for slot in self.slots], self, blocks)
        self.scaling = GradientScaling(kv.scope("norms"), self._complete_for_norm)
        self._embeddings = {
            slot: EmbeddingRows(kv, slot.layout, slot.parameter)
            for slot in self.slots
            if slot.name in embeddings and not slot.layout.by_rows and slot.layout.size_bytes >= BATCH_BYTES
        }
        self.streams = TrainingStreams(parameters.values())
        self._undeclared = [slot for slot in self.slots if not slot.layout.by_rows]
        """Declared at first use, so that frozen and server-updated parameters get no unused key."""
        self._names = list(parameters)
        self._prioritize = prioritize
        self._full_batch_bytes = ONE_HOST_BATCH_BYTES if kv._session.on_one_host else BATCH_BYTES
        self._lock = threading.RLock()  # Any thread may read a parameter.
        self._in_flight: dict[PendingCall, list[Slot]] = {}
        self._arrived: deque[PendingCall] = deque()  # Filled by the store's thread.
        self._replica_check: ReplicaCheck | None = None
        # Of the open round:
        self.gradient_was_read = False
        self._weight: float = 1
        self._due: dict[Slot, None] = {}  # Trained, and not yet sent. A dict, for its order.
        self._batch: list[Slot] = []
        self._batch_bytes = 0
        self._held: dict[Slot, Tensor | None] = {}
        self._held_are_means = False

    def begin(self, trained: Collection[Slot], weight: float = 1) -> None:
        """Complete the last round and open one for `trained`, which must be the same on all workers."""
        self.complete(self.slots)
        self.read_probe.note_round()
        self.gradient_was_read = False
        self._weight = weight
        self._due = dict.fromkeys(trained)
        self._batch, self._batch_bytes = [], 0
        self._held_are_means = False
        self.scaling.begin_round(trained)
        self._declare(self._due)
        if not self.asynchronous:
            flags = [slot in self._due for slot in self.slots]
            self._replica_check = ReplicaCheck(self.kv, self._names, flags, self.drift.next_round(trained))

    def is_due(self, slot: Slot) -> bool:
        return slot in self._due

    def send(self, slot: Slot) -> None:
        """Send what `.grad` holds at `slot.transfer.priority`: now, or with the next batch if it is small."""
        del self._due[slot]
        if slot.transfer.updated_in is not None and self.scaling.expected:
            self._hold(slot)
        else:
            self._queue(slot)

    def tied_embeddings(self) -> list[Slot]:
        """The slots for which `send_early_part` would pay."""
        return [slot for slot in self._embeddings if (rows := self._rows_of(slot)) and rows.wants_early_part]

    def send_early_part(self, slot: Slot, part: Tensor) -> None:
        """Send `part` of an embedding's gradient, with what `.grad` holds. `send` must follow as usual."""
        with self._lock, lazy.in_default_modes():
            so_far = take_gradient(slot)
            # A copy, as the mean overwrites it and the rest of the backward pass may read `part`.
            part = part.clone(memory_format=torch.contiguous_format) if so_far is None else so_far.add_(part)
            self.scaling.measure(slot, part)
            self._embeddings[slot].send_early_part(part, self._priority([slot]), self._weight)

    def finish(self) -> None:
        """Send the rest. A parameter without a gradient counts as zeros. Does not wait."""
        for slot in sorted(self._due, key=lambda slot: -slot.transfer.priority):
            self.send(slot)
        self._launch_batch()
        self.scaling.end_measuring()

    def is_untouched(self, parameters: Iterable[Tensor]) -> bool:
        """Whether the gradients of `parameters` are those of this round, and still as they were measured."""
        slots, parameters = self.scaling.slots, list(parameters)
        return (
            bool(slots)
            and not (self._held_are_means or self.scaling.clips)
            and all(slot.transfer.can_defer or slot in self._held for slot in slots)
            and set(map(id, parameters)).issuperset(id(slot.parameter) for slot in slots)
            and all(lazy.get_gradient(parameter) is None for parameter in parameters)
        )

    @property
    def holds_gradients(self) -> bool:
        return bool(self._held)

    @contextlib.contextmanager
    def means_in_grad(self) -> Iterator[None]:
        """Wait until `.grad` holds the means, even of held gradients. Those are held again afterwards."""
        servers = {slot: slot.transfer.updated_in for slot in self._held}
        try:
            for slot in servers:
                slot.transfer.updated_in = None
            if self._held_are_means or self.asynchronous:
                self._put_back(list(servers))
            else:
                self._declare(servers)
                self._send_held(list(servers))
            self.complete(self.slots)
            yield
        finally:
            self._held_are_means |= bool(servers)
            for slot, scope in servers.items():
                slot.transfer.updated_in = scope
                self._hold(slot)

    def send_held(self, slots: list[Slot]) -> None:
        """Clip and unscale the held gradients among `slots`, and send them to the servers' optimizer."""
        if held := {slot: self._held[slot] for slot in slots if slot in self._held}:
            with lazy.in_default_modes():
                self.scaling.apply(held)
            self._send_held(list(held))

    def drop_held(self, slots: list[Slot]) -> None:
        held = [slot for slot in slots if slot in self._held]
        self._held.update(dict.fromkeys(held))
        self._put_back(held)

    def stand_in(self, weight: float) -> bool:
        """Take part in the others' next round without data. False if no worker had any."""
        self.complete(self.slots)
        self.drift.next_round(())
        self.scaling.begin_round(())
        trained = [self.slots[position] for position in ReplicaCheck(self.kv, self._names, None, {}).wait()]
        for kv, slots in self._by_store(trained).items():
            if keys := [slot.layout.round_key for slot in slots if not slot.layout.by_rows]:
                kv.push(keys, [None] * len(keys), op="mean", weight=weight)
        # The others may not have created a sparse key yet, and only an `out` tells the store its shape.
        # These calls wait for their rounds, so they come last.
        for handle in [
            (slot.transfer.updated_in or self.kv).pushpull(
                slot.layout.rows_key, None, slot.layout.no_rows(), op="mean", weight=weight, async_op=True
            )
            for slot in trained
            if slot.layout.by_rows or self._rows_of(slot)
        ]:
            handle.wait()
        return bool(trained)

    def release_weights(self, slots: list[Slot], install: Update) -> None:
        """`step()` for slots that the servers update: `install` their weights, now or on arrival."""
        with self._lock, lazy.unguarded():
            for slot in slots:
                weights, slot.transfer.early_weights, slot.transfer.awaits_step = (
                    slot.transfer.early_weights,
                    None,
                    False,
                )
                if weights is None:
                    slot.transfer.update = install
                else:
                    install([slot.parameter], [weights])
                slot.guard.adjust()

    def complete(self, slots: Collection[Slot] = ()) -> None:
        """Wait for the transfers of `slots` and complete them, along with any others that have arrived."""
        self.complete_transfers(slot.transfer for slot in slots)

    @lazy.uncompiled
    def complete_transfers(self, transfers: Iterable[GradientTransfer]) -> None:
        with self._lock:
            awaited = dict.fromkeys(one.call for one in transfers if one.call is not None)
            if not awaited and not self.scaling.is_decided():
                return
            if self._needs_all():
                if awaited or all(call.is_completed() for call in self._in_flight):
                    self._complete_arrived(list(self._in_flight))
                return
            if not all(call.is_completed() for call in awaited):
                self._complete_arrived([])  # Use the wait to apply what has already arrived.
            self._complete_arrived(list(awaited))

    def settle(self) -> None:
        """Finish all transfers and updates, and remove the parameters' guards."""
        self.read_probe.settle()

    def _needs_all(self) -> bool:
        with _suggest_join_on_deadlock():
            return self.scaling.needs_all()

    @lazy.uncompiled
    def _complete_for_norm(self, everything: bool) -> None:
        with self._lock:
            self._needs_all()
            self.complete(self.slots if everything else ())

    def _declare(self, slots: Collection[Slot]) -> None:
        if new := [slot for slot in self._undeclared if slot in slots and slot.transfer.updated_in is None]:
            with lazy.unguarded():
                self.kv._declare({slot.layout.key: slot.layout.on_wire(slot.parameter.data) for slot in new})
            self._undeclared = sorted(
                set(self._undeclared).difference(new), key=lambda slot: slot.layout.position
            )

    def _rows_of(self, slot: Slot) -> EmbeddingRows | None:
        """None if it travels whole on all workers: the servers' optimizer and a codec need all of it."""
        rows = self._embeddings.get(slot)
        return (
            rows if rows and slot.transfer.updated_in is None and not self.kv.gradient_compression else None
        )

    def _hold(self, slot: Slot) -> None:
        with self._lock, lazy.unguarded():
            self._held[slot] = take_gradient(slot)
            self.scaling.measure(slot, self._held[slot])
            slot.transfer.awaits_step = True
            slot.guard.adjust()

    def _put_back(self, slots: list[Slot]) -> None:
        for slot in slots:
            lazy.set_gradient(slot.parameter, self._held.pop(slot))
            slot.transfer.awaits_step = False
            slot.guard.adjust()

    def _send_held(self, slots: list[Slot]) -> None:
        self._put_back(slots)
        for slot in sorted(slots, key=lambda slot: -slot.transfer.priority):
            self._queue(slot)
        self._launch_batch()

    def _queue(self, slot: Slot) -> None:
        if slot.layout.size_bytes >= self._full_batch_bytes or self._rows_of(slot):
            self._launch([slot])
            return
        self._batch.append(slot)
        self._batch_bytes += slot.layout.size_bytes
        if self._batch_bytes >= self._full_batch_bytes:
            self._launch_batch()

    def _launch_batch(self) -> None:
        batch, self._batch, self._batch_bytes = self._batch, [], 0
        if batch:
            # Sorted by key, so that adjacent keys are sent as one contiguous run.
            for slots in self._by_store(sorted(batch, key=lambda slot: slot.layout.position)).values():
                self._launch(slots)

    def _by_store(self, slots: list[Slot]) -> dict[KVStore, list[Slot]]:
        groups: dict[KVStore, list[Slot]] = {}
        for slot in slots:
            groups.setdefault(slot.transfer.updated_in or self.kv, []).append(slot)
        return groups

    def _priority(self, slots: list[Slot]) -> int:
        return max(slot.transfer.priority for slot in slots) if self._prioritize else 0

    def _launch(self, slots: list[Slot]) -> None:
        with self._lock, lazy.unguarded():
            rows = self._rows_of(slots[0]) if len(slots) == 1 else None
            how = self._priority(slots), self._weight, self.scaling
            call = send_whole(self.kv, slots, *how) if rows is None else send_rows(rows, slots[0], *how)
            self._in_flight[call] = slots
            for slot in slots:
                slot.transfer.call, slot.transfer.awaits_step = call, slot.transfer.updated_in is not None
                slot.transfer.final_grad = FinalGrad.NOTHING if slot.transfer.awaits_step else FinalGrad.MEAN
                slot.guard.adjust()
        for handle in call.handles:
            handle.add_done_callback(lambda _: self._arrived.append(call) if call.is_completed() else None)

    def _complete_arrived(self, calls: list[PendingCall]) -> None:
        while self._arrived:
            calls.append(self._arrived.popleft())
        calls = [call for call in dict.fromkeys(calls) if call in self._in_flight]
        if not calls:
            return
        with contextlib.nullcontext() if self.asynchronous else _suggest_join_on_deadlock():
            if self._replica_check is not None:
                self._replica_check.wait()
                self.drift.report_drift(self._replica_check.differing())
                self._replica_check = None
            for call in calls:
                call.wait()
        with lazy.in_default_modes(), self.streams.entered():
            deliver(calls, self._in_flight, self.scaling)


@contextlib.contextmanager
def _suggest_join_on_deadlock() -> Iterator[None]:
    try:
        yield
    except Deadlock as error:
        error.args = (f"{error} If workers have different numbers of batches, train inside `model.join()`.",)
        raise
