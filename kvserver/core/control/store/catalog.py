"""The coordinator's list of keys. It places each once, and checks that workers agree on shape and dtype."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator

from kvserver.core.balancer import Capacity
from kvserver.core.control.log import RecordLog
from kvserver.core.control.store.machine_memory import KeysWithNeeds, MachineMemory, slot_bytes
from kvserver.core.control.store.memory_budget import MemoryBudget
from kvserver.core.control.store.replica_sets import ReplicaSets
from kvserver.core.names import (
    COLLECTIVES,
    in_scope,
    key_text,
    mismatch_text,
    spec_text,
    unknown_key,
)
from kvserver.core.placement import Placer, row_values, slots
from kvserver.core.ranges import RangeMap
from kvserver.errors import KVStoreError, Mismatch, ProtocolError
from kvserver.limits import FIRST_CLIENT, KEY_DIMENSIONS_MAX, KEY_VALUES_MAX, KEYS_MAX
from kvserver.wire.control import ClosedRange, ClosedRounds
from kvserver.wire.data import INIT_ROUND, NO_VALUE
from kvserver.wire.dtypes import DTYPE_NAMES
from kvserver.wire.keys import (
    Declare,
    Intent,
    Inventory,
    Layout,
    Listing,
    MemoryNeeds,
    Name,
    Piece,
    Scope,
    Spec,
)
from kvserver.wire.records import KeyRecord, NeedsRecord


class SpecsDiffer(Exception):
    """Two workers introduced a key with different shapes or dtypes.

    This ends the job: neither takes precedence, and one of them has already begun a round.
    """


class Catalog:
    def __init__(self, placer: Placer, log: RecordLog) -> None:
        self.placer = placer
        self.replica_sets = ReplicaSets(placer.balancer, log)
        self.freed_pieces: list[Piece] = []
        """As in `Free`. Whoever tells the shards empties it."""
        self.needs: dict[Scope, MemoryNeeds] = {}
        self.machines = MachineMemory(placer.balancer)
        self.memory: MemoryBudget | None = None
        """Set if a server has a limit."""
        self.models: set[tuple[Scope, Name]] = set()
        """The names that published models have taken."""
        self.records: dict[Scope, dict[Name, KeyRecord]] = {}
        self.changed: set[tuple[Scope, Name]] = set()
        """The keys that the last job has changed. Whoever saves them empties it."""
        self.needs_whole_save = False
        """The data directory differs in more than those and the keys in use."""
        self._log = log
        self._count = 0
        log.on(KeyRecord, self._apply, self._apply_removal)
        log.on(NeedsRecord, self._apply_needs, self._apply_removal_of_needs)

    def __len__(self) -> int:
        return self._count

    @property
    def has_lasting_keys_in_use(self) -> bool:
        return any(True for _ in self.lasting_scopes_in_use())

    def lasting_scopes_in_use(self) -> Iterator[Scope]:
        for scope, own in self.records.items():
            if any(record.in_use and not record.layout.scratch for record in own.values()):
                yield scope

    def has(self, scope: Scope, name: Name) -> bool:
        return name in self.records.get(scope, ())

    def is_in_use(self, scope: Scope, name: Name) -> bool:
        return self.has(scope, name) and self.records[scope][name].in_use

    def listing(self, request: Inventory) -> tuple[Listing, ...]:
        scopes = self._scopes_within(request.scope) if request.nested else [request.scope]
        return tuple(
            Listing(scope, own[name].layout.spec)
            for scope in scopes
            if (own := self.records.get(scope)) and scope[-1:] != (COLLECTIVES,)
            for name in request.names or own
            if name in own and (request.with_scratch or not own[name].layout.scratch)
            if not request.changed or own[name].in_use or (scope, name) in self.changed
        )

    def declare(self, rank: int, request: Declare, first: int = 0) -> tuple[Layout, ...] | None:
        """Return the keys' layouts, or None while they wait for rank `first`. An error changes nothing."""
        scope, intent = request.scope, request.intent
        if not request.specs:
            raise ProtocolError("a declaration of no keys")
        new = {spec.name: spec for spec in request.specs if not self._check(rank, scope, intent, spec)}
        if self._count + len(new) > KEYS_MAX:
            raise KVStoreError(f"a job holds at most {KEYS_MAX:,} keys")
        # Check memory before any rank starts to wait for rank 0, so that all ranks get the same refusal.
        if new:
            self._check_memory(request, new.values())
        if new and intent is Intent.INIT and rank != first:
            return None
        is_worker, layouts = rank < FIRST_CLIENT, []
        for spec in request.specs:
            if (record := self.records.get(scope, {}).get(spec.name)) is None:
                pieces = self.placer.choose(scope, spec, request.whole, self._new_segment)
                layout = Layout(spec, intent is Intent.INIT, pieces, request.scratch, not is_worker)
                self._log.append(record := KeyRecord(scope, layout, rank, is_worker))
            elif is_worker and not record.in_use:
                self._log.append(record._replace(in_use=True))
            layouts.append(record.layout)
        return tuple(layouts)

    def reserve(self, scope: Scope, needs: MemoryNeeds) -> None:
        """Count a scope's optimizer or compression state, which servers free only with its keys."""
        old = self.needs.get(scope, MemoryNeeds())
        if (needs := needs.with_those_of(old)) == old:
            return
        what = f"the state of the optimizer or compression{in_scope(scope)}"
        if self.memory:
            self.memory.check_needs(scope, needs, what)
        specs = [record.layout.spec for record in self.records.get(scope, {}).values()]
        if self.machines.may_be_short_of(_size_bytes(specs, needs) - _size_bytes(specs, old)):
            before, after = self._with_needs(self.needs), self._with_needs(self.needs | {scope: needs})
            self.machines.check(before, after, self.placer.balancer, what)
        self._log.append(NeedsRecord(scope, needs))

    def _with_needs(self, needs: dict[Scope, MemoryNeeds]) -> KeysWithNeeds:
        for scope, own in self.records.items():
            yield from zip(
                (one.layout for one in own.values()), itertools.repeat(needs.get(scope, MemoryNeeds()))
            )

    def rearrange(self, barred: Collection[tuple[int, int]], *, evens: bool) -> bool:
        """Choose new targets, starting from where the segments are. Return whether all have found a place."""
        balancer, memory, layouts = self.placer.balancer, self.memory, self._layouts() if self.memory else {}
        for segment, one in self.replica_sets.items():
            replicas = sorted(one.replicas, key=lambda replica: not replica.complete)
            balancer.assign(segment, (one.primary, *(replica.shard for replica in replicas)))
        if memory:
            memory.recount(layouts)
        capacity = (memory.capacity(layouts) if memory else Capacity({}, {}))._replace(barred=barred)
        fits = balancer.repair(capacity)
        if evens and fits:
            balancer.even_out(capacity)
        if memory:
            memory.recount(layouts)
        self.placer.close_pages()
        self.replica_sets.review()
        return fits

    def key_text_of(self, segment: int) -> str:
        return next(
            key_text(scope, layout.spec.name)
            for scope, layouts in self._layouts().items()
            for layout in layouts
            if any(piece.segment == segment for piece in layout.pieces)
        )

    def _layouts(self) -> dict[Scope, list[Layout]]:
        return {scope: [one.layout for one in own.values()] for scope, own in self.records.items() if own}

    def remove(self, outer: Scope) -> None:
        """Delete the keys of a scope and of those within it."""
        self._remove_needs(lambda scope: scope[: len(outer)] == outer)
        for scope in self._scopes_within(outer):
            self.needs_whole_save |= not all(one.layout.scratch for one in self.records[scope].values())
            self.delete(scope, list(self.records[scope]))

    def delete(self, scope: Scope, names: Iterable[Name]) -> None:
        pieces: list[Piece] = []
        for name in names:
            self._log.remove(record := self.records[scope][name])
            pieces += record.layout.pieces
        segments = dict.fromkeys(piece.segment for piece in pieces)
        self.replica_sets.free([segment for segment in segments if not self.placer.is_used(segment)])
        self.freed_pieces += [piece for piece in pieces if self.placer.is_used(piece.segment)]
        self.machines.note_deletion()
        if pieces and scope in self.needs and scope not in self.records:
            self._log.remove(NeedsRecord(scope, self.needs[scope]))

    def end_job(self, reports: Collection[ClosedRounds]) -> tuple[ClosedRange, ...]:
        """Delete the job's scratch keys, and those without a value. The others stay, as if from `init`.

        Return the pieces of the keys whose last round has closed only in part.
        """
        rounds: defaultdict[int, RangeMap[int]] = defaultdict(lambda: RangeMap(KEY_VALUES_MAX, NO_VALUE))
        written = {segment for report in reports for segment in report.written}
        self.changed = set()
        for segment, lo, hi, round in itertools.chain.from_iterable(report.ranges for report in reports):
            rounds[segment].assign(lo, hi, round)
        undo: list[ClosedRange] = []
        for scope, layout, rank, _ in [
            one for own in self.records.values() for one in own.values() if one.in_use
        ]:
            pieces = layout.pieces
            found = {round for one in pieces for round in rounds[one.segment].within(one.lo, one.hi)}
            if layout.scratch or NO_VALUE in found:
                self.delete(scope, [layout.spec.name])
                continue
            self._log.append(KeyRecord(scope, layout._replace(initialised=True, inherited=True), rank, False))
            if not layout.inherited or found != {INIT_ROUND} or any(one.segment in written for one in pieces):
                self.changed.add((scope, layout.spec.name))
            if len(found) > 1:
                undo += [ClosedRange(one.segment, one.lo, one.hi, min(found)) for one in pieces]
        self._remove_needs(lambda scope: scope not in self.records)
        return tuple(undo)

    def _remove_needs(self, is_over: Callable[[Scope], bool]) -> None:
        """A worker may reserve before a scope has any key."""
        for scope, needs in list(self.needs.items()):
            if is_over(scope):
                self._log.remove(NeedsRecord(scope, needs))

    def _new_segment(self, shard: int) -> int:
        self.replica_sets.create(segment := self._log.next_number("segments") - 1, shard)
        return segment

    def _check_memory(self, request: Declare, specs: Collection[Spec]) -> None:
        scope, needs = request.scope, self.needs.get(request.scope, MemoryNeeds())
        if not ((may_be_short := self.machines.may_be_short_of(_size_bytes(specs, needs))) or self.memory):
            return
        trial = self.placer.copy()
        numbers = itertools.count(self._log.counters["segments"])
        layouts = [
            Layout(spec, False, trial.place(scope, spec, request.whole, numbers), request.scratch)
            for spec in specs
        ]
        largest = max(specs, key=slots)
        what = f"{key_text(scope, largest.name)} of {spec_text(largest)}"
        what += f", with {len(specs) - 1:,} more," * (len(specs) > 1)
        if self.memory:
            self.memory.check_keys(scope, layouts, trial.balancer, what)
        if may_be_short:
            after = itertools.chain(self._with_needs(self.needs), zip(layouts, itertools.repeat(needs)))
            self.machines.check(self._with_needs(self.needs), after, trial.balancer, what)

    def _apply(self, record: KeyRecord) -> None:
        scope, layout = record.scope, record.layout
        if layout.spec.name not in (records := self.records.setdefault(scope, {})):
            self._count += 1
            self.placer.add(scope, layout.spec, layout.pieces)
            if self.memory:
                self.memory.count(scope, layout, 1)
        records[layout.spec.name] = record

    def _apply_removal(self, record: KeyRecord) -> None:
        scope, layout = record.scope, record.layout
        del self.records[scope][layout.spec.name]
        if not self.records[scope]:
            del self.records[scope]
        self._count -= 1
        self.placer.remove(scope, layout)
        if self.memory:
            self.memory.count(scope, layout, -1)

    def _apply_needs(self, record: NeedsRecord) -> None:
        self.needs[record.scope] = record.needs

    def _apply_removal_of_needs(self, record: NeedsRecord) -> None:
        del self.needs[record.scope]

    def _scopes_within(self, outer: Scope) -> list[Scope]:
        return [scope for scope in self.records if scope[: len(outer)] == outer]

    def _check(self, rank: int, scope: Scope, intent: Intent, spec: Spec) -> bool:
        """Return whether the key exists."""
        record = self.records.get(scope, {}).get(spec.name)
        if record is None:
            if (scope, spec.name) in self.models:
                raise Mismatch(f"{key_text(scope, spec.name)} is a published model. Read it with fetch.")
            if intent is Intent.LOOK_UP or not spec.dtype:
                raise unknown_key(scope, spec.name, rank)
            if (
                spec.dtype not in DTYPE_NAMES
                or len(spec.shape) > KEY_DIMENSIONS_MAX
                or any(length < 0 for length in spec.shape[spec.hashed :])
                or (spec.sparse and not all(spec.shape or [0]))
            ):
                raise ProtocolError(f"a key of {spec_text(spec)}")
            if max(slots(spec), spec.hashed and row_values(spec) * 2**20) > KEY_VALUES_MAX:
                raise Mismatch(f"{key_text(scope, spec.name)} of {spec_text(spec)} is too large for any job")
            return False
        known = record.layout.spec
        # Only `init` says whether a key is sparse: a dense tensor may go with either kind.
        if spec.dtype and spec != (
            known if intent is Intent.INIT or spec.sparse else known._replace(sparse=False)
        ):
            if intent is Intent.INTRODUCE and not record.layout.initialised:
                raise SpecsDiffer(
                    f"{key_text(scope, spec.name)}: rank {record.rank} passed {spec_text(known)}, but rank "
                    f"{rank} passed {spec_text(spec)}. All workers must use the same shape and dtype."
                )
            raise Mismatch(mismatch_text(scope, rank, known, spec))
        return True


def _size_bytes(specs: Iterable[Spec], needs: MemoryNeeds) -> float:
    return sum(slots(spec) * slot_bytes(spec, needs) for spec in specs)
