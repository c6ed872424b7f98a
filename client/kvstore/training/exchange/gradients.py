"""Averages gradients through the store, in the background and in their own memory.

A round is `begin()`, `send()` for gradients as they appear, and `finish()`. A group leaves once it has all
its gradients. Those are taken out of `.grad`, because a later backward pass would add to them unnoticed. A
transfer is *completed* when something needs the result or finds that it has arrived: the deferred update
runs, and the mean goes back into `.grad` unless that has been cleared.

Where the servers run the optimizer, what comes back is the new weights, and `.grad` stays empty. The servers
apply a gradient at once, so if the script may clip or unscale, those gradients are *held* until `step()`.

Parameters are matched by name, so workers may produce their gradients in any order.
"""

import contextlib
import functools
import threading
import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from kvstore.store import KVStore, lowlevel
from kvstore.training import lazy
from kvstore.training.advice import advising
from kvstore.training.exchange.background import Background
from kvstore.training.exchange.embedding_rows import EmbeddingRows
from kvstore.training.exchange.gradient_calls import BucketCall, deliver, send_rows, send_whole, take_gradient
from kvstore.training.exchange.host_group import HostGroup
from kvstore.training.exchange.norms.scaling import GradientScaling
from kvstore.training.exchange.pace import Pace
from kvstore.training.exchange.parameters.groups import SMALL_BYTES, Group, divide
from kvstore.training.exchange.parameters.slot import Slot
from kvstore.training.exchange.parameters.transfer import FinalGrad, GradientTransfer, PendingCall, Update
from kvstore.training.exchange.read_probe import ReadProbe
from kvstore.training.exchange.replica_checks.drift import DriftCheck
from kvstore.training.exchange.replica_checks.per_round import ReplicaCheck
from kvstore.training.exchange.scattered import ScatteredRound
from kvstore.training.lazy import aliases
from kvstore.training.lazy.cuda_streams import TrainingStreams
from kvstore.training.shards.place import ShardPlace

_JOIN_ADVICE = "If workers have different numbers of batches, even them out, or train inside `model.join()`."


class GradientExchange:
    """The rounds of one model's gradients. `kv` should be a scope that holds no other model."""

    def __init__(
        self,
        kv: KVStore,
        parameters: Mapping[str, Tensor],
        *,
        sparse: Collection[str] = (),
        embeddings: Collection[str] = (),
        prioritize: bool = True,
        compare_every: int | None = None,
        place: ShardPlace = ShardPlace(),  # noqa: B008
        fsdp: Mapping[str, object] | None = None,
    ) -> None:
        """`sparse` names the parameters whose gradients are sparse, and `embeddings` those of dense lookups.

        Only the touched rows of the former travel, and of the latter where that is smaller. `fsdp` has
        FSDP's records of the parameters.
        """
        everyone, kv = kv, place.counterparts(kv)
        self.kv = kv
        self.asynchronous = kv.type == "dist_async"
        self.slots = [
            Slot(self, name, parameter, position, name in sparse, (fsdp or {}).get(name))
            for position, (name, parameter) in enumerate(parameters.items())
        ]
        for slot, others in zip(self.slots, aliases.neighbours(parameters.values()), strict=True):
            slot.guard.neighbours = [self.slots[other].guard for other in others]
        self.drift = DriftCheck(kv, compare_every)
        self.read_probe = ReadProbe([slot.guard for slot in self.slots], self, self.drift)
        self.streams = TrainingStreams(parameters.values())
        self._background = Background(kv, self.streams)
        self.place = place
        self.scaling = GradientScaling(kv, everyone, place, self._background, self._complete_for_norm)
        self._embeddings = {
            slot: EmbeddingRows(kv, slot.layout, slot.parameter, self._background)
            for slot in self.slots
            if slot.name in embeddings and not slot.layout.by_rows and slot.layout.size_bytes >= SMALL_BYTES
        }
        self._names = list(parameters)
        self._prioritize = prioritize
        self._lock = threading.RLock()  # Any thread may read a parameter.
        self._in_flight: dict[PendingCall, list[Slot]] = {}
        self._arrived: deque[PendingCall] = deque()  # Filled by the store's thread.
        self._replica_check: ReplicaCheck | None = None
        self._pace = Pace()
        self._groups: list[Group] = []
        self._group_of: dict[Slot, Group] = {}
        self._grouped_for: object = None
        self.host_group: HostGroup | None = None
        """While it is set, rounds go through it. They must have a weight of 1, and data from all workers."""
        # Of the open round:
        self.gradient_was_read = False
        self.arrived_in_time = False
        """Whether `finish` found all means back in time, so that nothing was guarded."""
        self._wait_limit_s = 0.0
        self._weight: float = 1
        self._due: dict[Slot, Group] = {}  # Trained, and not yet sent.
        self._bucket_calls: list[BucketCall] = []
        self._scattered: ScatteredRound | None = None
        self._held: dict[Slot, Tensor | None] = {}
        self._held_are_means = False

    @property
    def is_idle(self) -> bool:
        return not self._in_flight

    def begin(self, trained: list[Slot], weight: float = 1) -> None:
        """Complete the last round and open one for `trained`, which must be the same on all workers."""
        self.complete_all()
        self.read_probe.note_round()
        self.gradient_was_read = self.arrived_in_time = self._held_are_means = False
        self._weight = weight
        self._regroup(trained)
        self._due = self._group_of.copy()
        for group in self._groups:
            group.missing = len(group.slots)
        self._scattered = None
        if self.host_group is not None and not self.kv.gradient_compression:
            self._scattered = ScatteredRound(
                self.kv, self.host_group, list(filter(self._is_whole, self._groups))
            )
        self._wait_limit_s = self._pace.wait_limit_s(len(trained))
        if self.scaling.must_estimate or any(group.kv is not self.kv for group in self._groups):
            self._wait_limit_s = 0.0
        if not self.asynchronous:
            measures = self.scaling.will_measure and not self._wait_limit_s
            flags, digests = [slot in self._due for slot in self.slots], self.drift.next_round(trained)
            self._replica_check = ReplicaCheck(self.kv, self._names, flags, measures=measures)
            if digests is not None:
                self._replica_check.send_with(digests, self._background)
        self.scaling.begin_round(trained, [] if self._wait_limit_s else self._groups, self._replica_check)

    def is_due(self, slot: Slot) -> bool:
        return slot in self._due

    def in_bucket(self, slot: Slot) -> bool:
        """Whether a gradient that is due will be copied, so that its own memory is not overwritten."""
        return self._due[slot].bucket is not None

    def send(self, slot: Slot) -> None:
        """Send what `.grad` holds at `slot.transfer.priority`: now, or with the last of its group."""
        group = self._due.pop(slot)
        group.missing -= 1
        if group.missing:
            return
        if group.kv is not self.kv and self.scaling.expected:
            for member in group.slots:
                self._hold(member)
        else:
            self._launch(group)

    def tied_embeddings(self) -> list[Slot]:
        """The embeddings whose output layer's gradient is worth sending with `send_early_part`."""
        return [slot for slot in self._embeddings if (rows := self._rows_of(slot)) and rows.wants_early_part]

    def send_early_part(self, slot: Slot, part: Tensor) -> None:
        """Send `part` of an embedding's gradient, with what `.grad` holds. `send` must follow as usual."""
        with self._lock, lazy.in_default_modes():
            so_far = take_gradient(slot)
            # A copy, as the mean overwrites it and the rest of the backward pass may read `part`.
            part = part.clone(memory_format=torch.contiguous_format) if so_far is None else so_far.add_(part)
            self.scaling.measure(slot, part)
            self._send_replica_check()
            self._embeddings[slot].send_early_part(part, self._priority(self._due[slot]), self._weight)

    def finish(self, awaited: Collection[Slot] = ()) -> None:
        """Send the rest, and wait for the means of `awaited`. A missing gradient counts as zeros.

        It waits for all, but only briefly, if the network has kept up in the last rounds.
        """
        for slot in sorted(self._due, key=lambda slot: -slot.transfer.priority):
            self.send(slot)
        self._send_replica_check()
        self.scaling.end_measuring()
        self._pace.note_finish()
        deadline_s = time.monotonic() + self._wait_limit_s
        with self._lock, lazy.unguarded():
            calls, self._bucket_calls = self._bucket_calls, []
            for call in calls:
                call.take_gradients()
                self._track(call, call.bucket.slots)
            if self._wait_limit_s:
                self.arrived_in_time = all(call.wait_until(deadline_s) for call in self._in_flight)
            for call in () if self.arrived_in_time else calls:
                call.leave_shared_memory(awaited)
                for slot in call.bucket.slots:
                    slot.guard.adjust()
        if self.arrived_in_time or awaited:
            self.complete(self.slots if self.arrived_in_time else awaited)

    def is_untouched(self, parameters: Iterable[Tensor]) -> bool:
        """Whether the gradients of `parameters` are those of this round, and still as they were measured."""
        slots = self.scaling.slots
        if (
            not slots
            or self._held_are_means
            or self.scaling.clips
            or not all(slot.transfer.can_defer or slot in self._held for slot in slots)
        ):
            return False
        parameters = list(parameters)
        with lazy.unguarded():
            have_gradients = [lazy.GRAD.__get__(parameter) is not None for parameter in parameters]
        return set(map(id, parameters)) >= {id(slot.parameter) for slot in slots} and not any(have_gradients)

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
                self._send_held(list(servers))
            self.complete_all()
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

    def shadow_step(self, weight: float) -> bool:
        """Take part in the others' next round without data. False if no worker had any."""
        self.complete_all()
        self.drift.next_round(())
        self.scaling.begin_round([], [], None)
        trained = [self.slots[position] for position in ReplicaCheck(self.kv, self._names, None).wait()]
        self._regroup(trained)
        for group in self._groups:
            if not group.slots[0].layout.by_rows:
                group.kv.push(group.keys, [None] * len(group.keys), op="mean", weight=weight)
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
                weights = slot.transfer.early_weights
                slot.transfer.early_weights, slot.transfer.awaits_step = None, False
                if weights is None:
                    slot.transfer.update = install
                else:
                    install([slot.parameter], [weights])
                slot.guard.adjust()

    def complete(self, slots: Collection[Slot] = ()) -> None:
        """Wait for the transfers of `slots` and complete them, along with any others that have arrived."""
        if self._in_flight:
            self.complete_transfers([slot.transfer for slot in slots])

    def complete_all(self) -> None:
        if self._in_flight:
            self.complete_transfers([slots[0].transfer for slots in list(self._in_flight.values())])

    @lazy.uncompiled
    def complete_transfers(self, transfers: Iterable[GradientTransfer]) -> None:
        with self._lock:
            awaited = {one.call: None for one in transfers if one.call is not None}
            if not awaited and not self.scaling.is_decided():
                return
            if self._needs_all():
                if awaited or all(call.is_completed() for call in self._in_flight):
                    self._complete_arrived(list(self._in_flight))
                return
            if not all(call.is_completed() for call in awaited):
                self._complete_arrived([])  # Use the wait to apply what has already arrived.
            self._complete_arrived(list(awaited))

    def finish_pending(self) -> None:
        """Finish all transfers and updates, and remove the parameters' guards."""
        self.read_probe.finish_pending()

    def share_norm_on_arrival(self) -> None:
        """Give the other shards the norm of this one's means once they are back, from another thread."""
        if (send := self.scaling.norm_sender()) is None:
            return
        calls = list(self._in_flight)

        def unapplied() -> dict[Slot, Tensor | None]:
            return {
                s: one
                for call, own in self._in_flight.items()
                for s, one in zip(own, call.peek(), strict=True)
            }

        def share() -> None:
            while calls:
                calls.pop().wait()
            with self._lock, lazy.in_default_modes(), self.streams.on_new_thread():
                send(unapplied)

        lowlevel.in_background(self.kv, "the gradients whose norm other shards need", share)

    def _needs_all(self) -> bool:
        with advising(_JOIN_ADVICE):
            return self.scaling.needs_all()

    @lazy.uncompiled
    def _complete_for_norm(self, everything: bool) -> None:
        with self._lock:
            self._needs_all()
            self.complete(self.slots if everything else ())

    def _regroup(self, trained: list[Slot]) -> None:
        with lazy.unguarded():
            kinds = [
                (slot.transfer.updated_in, slot.parameter.dtype, slot.parameter.device) for slot in trained
            ]
        compressed = bool(self.kv.gradient_compression)
        if self._grouped_for != (trained, kinds, compressed):
            self._groups = self._divide(trained, buckets=not compressed)
            self._group_of = {slot: group for group in self._groups for slot in group.slots}
            self._grouped_for = trained, kinds, compressed

    def _divide(self, slots: list[Slot], *, buckets: bool) -> list[Group]:
        """Keys are declared only now, so that frozen and server-updated parameters get no unused one."""
        groups = divide(
            self.kv, slots, set(filter(self._rows_of, slots)), self.place.repeated, buckets=buckets
        )
        tensors: dict[str, Tensor] = {}
        with lazy.in_default_modes():
            for group in groups:
                if group.bucket:
                    tensors[group.bucket.key] = group.bucket.buffer
                elif group.kv is self.kv and not group.slots[0].layout.by_rows:
                    tensors |= {one.layout.key: one.layout.on_wire(one.values) for one in group.slots}
            lowlevel.declare(self.kv, tensors)
        return groups

    def _rows_of(self, slot: Slot) -> EmbeddingRows | None:
        """None if it travels whole on all workers: the servers' optimizer and a codec need all of it."""
        rows = self._embeddings.get(slot)
        return (
            rows if rows and slot.transfer.updated_in is None and not self.kv.gradient_compression else None
        )

    def _is_whole(self, group: Group) -> bool:
        """Whether its gradients travel dense and from their own memory, and their means come back."""
        first = group.slots[0]
        return group.kv is self.kv and not (group.bucket or first.layout.by_rows or self._rows_of(first))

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
        for group in sorted(self._divide(slots, buckets=False), key=lambda group: -group.priority):
            self._launch(group)

    def _priority(self, group: Group) -> int:
        return group.priority if self._prioritize else 0

    def _send_replica_check(self) -> None:
        if self._replica_check is not None:
            self._replica_check.send()

    def _launch(self, group: Group) -> None:
        self._send_replica_check()
        how = self._priority(group), self._weight, self.scaling
        call: PendingCall
        with self._lock, lazy.unguarded():
            if group.bucket:
                self._bucket_calls.append(call := BucketCall(self.kv, group.bucket, *how))
            else:
                if self._scattered is not None and group in self._scattered.unsent:
                    call = self._scattered.send(group, self._priority(group), self.scaling)
                elif rows := self._rows_of(group.slots[0]):
                    call = send_rows(rows, group.slots[0], *how)
                else:
                    call = send_whole(group, *how)
                self._track(call, group.slots)
                for slot in group.slots:
                    slot.guard.adjust()
        for handle in call.handles:
            handle.add_done_callback(functools.partial(self._note_arrival, call))

    def _note_arrival(self, call: PendingCall, _: object) -> None:
        if call.is_completed():
            self._pace.note_arrival()
            self._arrived.append(call)

    def _track(self, call: PendingCall, slots: list[Slot]) -> None:
        self._in_flight[call] = slots
        on_servers = slots[0].transfer.updated_in is not None
        final_grad = FinalGrad.NOTHING if on_servers else FinalGrad.MEAN
        for slot in slots:
            slot.transfer.call, slot.transfer.final_grad = call, final_grad
            slot.transfer.awaits_step = on_servers

    def _complete_arrived(self, awaited: list[PendingCall]) -> None:
        # A bucket's call may arrive before the backward pass has ended, and is then not yet in flight here.
        arrived = [self._arrived.popleft() for _ in range(0 if self._bucket_calls else len(self._arrived))]
        calls = [call for call in dict.fromkeys(awaited + arrived) if call in self._in_flight]
        if not calls:
            return
        with contextlib.nullcontext() if self.asynchronous else advising(_JOIN_ADVICE):
            if self._replica_check is not None:
                self._replica_check.wait()
                self.drift.report_drift(self._replica_check.differing())
                self._replica_check = None
            for call in calls:
                call.wait()
        with lazy.in_default_modes(), self.streams.entered():
            deliver(calls, self._in_flight, self.scaling)
