"""The coordinator's list of keys. It places each once, and checks that workers agree on shape and dtype."""

import copy
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from kvserver.core.control.ledger import Ledger
from kvserver.core.control.memory_budget import MemoryBudget
from kvserver.core.holders import Room
from kvserver.core.names import (
    COLLECTIVES,
    in_scope,
    is_model_scope,
    key_text,
    mismatch_text,
    spec_text,
    unknown_key,
)
from kvserver.core.placement import Placer, row_values, slots
from kvserver.core.ranges import RangeMap
from kvserver.errors import KVStoreError, Mismatch, ProtocolError
from kvserver.limits import FIRST_CLIENT, KEY_DIMENSIONS_MAX, KEY_VALUES_MAX, KEYS_MAX
from kvserver.wire.books import KeyRecord, NeedsRecord
from kvserver.wire.control import ClosedRange
from kvserver.wire.data import NO_VALUE
from kvserver.wire.dtypes import DTYPE_NAMES
from kvserver.wire.keys import Declare, Intent, Inventory, Layout, Listing, MemoryNeeds, Name, Scope, Spec
from kvserver.wire.replicas import ReplicaSet


class Conflict(Exception):
    """Two workers introduced a key with different shapes or dtypes.

    This ends the job: neither takes precedence, and one of them has already begun a round.
    """


class Catalog:
    def __init__(
        self, placer: Placer, memory: MemoryBudget | None = None, ledger: Ledger | None = None
    ) -> None:
        """`memory` is given if a server has a limit."""
        self.placer = placer
        self.memory = memory
        self.ledger = ledger or Ledger()
        self.models: set[tuple[Scope, Name]] = set()
        """The names that published models have taken."""
        self._records: dict[Scope, dict[Name, KeyRecord]] = {}
        self._unused: set[tuple[Scope, Name]] = set()
        """The keys that no worker of the present job knows."""
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def has(self, scope: Scope, name: Name) -> bool:
        return name in self._records.get(scope, ())

    def is_in_use(self, scope: Scope, name: Name) -> bool:
        return self.has(scope, name) and (scope, name) not in self._unused

    def listing(self, request: Inventory) -> tuple[Listing, ...]:
        scopes = self._scopes_within(request.scope) if request.nested else [request.scope]
        return tuple(
            Listing(scope, own[name].layout.spec)
            for scope in scopes
            if (own := self._records.get(scope)) and scope[-1:] != (COLLECTIVES,)
            for name in request.names or own
            if name in own and (request.with_scratch or not own[name].layout.scratch)
        )

    def declare(self, rank: int, request: Declare, first: int = 0) -> tuple[Layout, ...] | None:
        """Return the keys' layouts, or None while they wait for rank `first`. An error changes nothing."""
        scope, intent = request.scope, request.intent
        if not request.specs:
            raise ProtocolError("a declaration of no keys")
        new = {spec.name: spec for spec in request.specs if not self._check(rank, scope, intent, spec)}
        if self._count + len(new) > KEYS_MAX:
            raise KVStoreError(f"a job holds at most {KEYS_MAX:,} keys")
        waits = bool(new) and intent is Intent.INIT and rank != first
        # Check memory before any rank starts to wait for rank 0, so that all ranks get the same refusal.
        if new and self.memory:
            tentative = self.placer.copy()
            layouts = [
                Layout(one, False, tentative.place(scope, one, request.whole), request.scratch)
                for one in new.values()
            ]
            largest = max(new.values(), key=slots)
            what = f"{key_text(scope, largest.name)} of {spec_text(largest)}"
            what += f", with {len(new) - 1:,} more," * (len(new) > 1)
            (copy.copy(self.memory) if waits else self.memory).add_keys(
                scope, layouts, tentative.holders, what
            )
        if waits:
            return None
        records = self._records.setdefault(scope, {})
        for name, spec in new.items():
            pieces = self.placer.place(scope, spec, request.whole)
            layout = Layout(spec, intent is Intent.INIT, pieces, request.scratch, rank >= FIRST_CLIENT)
            records[name] = KeyRecord(scope, layout, rank)
            self.ledger.put(("key", scope, name), records[name])
        self._count += len(new)
        if rank < FIRST_CLIENT:
            self._unused.difference_update((scope, spec.name) for spec in request.specs)
        elif not is_model_scope(scope):
            self._unused.update((scope, name) for name in new)
        return tuple(records[spec.name].layout for spec in request.specs)

    def reserve(self, scope: Scope, needs: MemoryNeeds) -> None:
        if self.memory:
            self.memory.add_needs(scope, needs, f"the state of the optimizer or compression{in_scope(scope)}")
            self.ledger.put(("needs", scope), NeedsRecord(scope, self.memory.needs_of(scope)))

    def restore(
        self, records: list[KeyRecord], needs: list[NeedsRecord], homes: Mapping[int, ReplicaSet]
    ) -> None:
        """Fill an empty catalog from the books."""
        holders = self.placer.holders
        for record in records:
            scope, (spec, _, pieces, _, _), _ = record
            self._records.setdefault(scope, {})[spec.name] = record
            self.ledger.put(("key", scope, spec.name), record)
            for piece in (piece for piece in pieces if piece.segment not in holders.of):
                holders.add(piece.segment, homes[piece.segment].primary, spec.hashed)
            self.placer.count(spec, pieces)
        self._count = len(records)
        for one in needs:
            self.ledger.put(("needs", one.scope), one)
        if self.memory:
            self.memory.recount(self._layouts(), dict(needs))

    def rearrange(
        self, homes: Mapping[int, ReplicaSet], barred: Collection[tuple[int, int]], *, evens: bool
    ) -> list[int]:
        """Choose new holders, starting from where the segments are. Return those that have no place."""
        holders, memory, layouts = self.placer.holders, self.memory, self._layouts()
        for segment, home in homes.items():
            copies = sorted(home.replicas, key=lambda copy: not copy.complete)
            holders.assign(segment, (home.primary, *(copy.shard for copy in copies)))
        if memory:
            memory.recount(layouts, {})
        room = (memory.room(layouts) if memory else Room({}, {}))._replace(barred=barred)
        homeless = holders.repair(room)
        if evens and not homeless:
            holders.even_out(self.placer.shares, room)
        if memory:
            memory.recount(layouts, {})
        self.placer.close_pages()
        return homeless

    def key_text_of(self, segment: int) -> str:
        return next(
            key_text(scope, layout.spec.name)
            for scope, layouts in self._layouts().items()
            for layout in layouts
            if any(piece.segment == segment for piece in layout.pieces)
        )

    def _layouts(self) -> dict[Scope, list[Layout]]:
        return {scope: [one.layout for one in own.values()] for scope, own in self._records.items() if own}

    def remove(self, outer: Scope) -> tuple[int, ...]:
        """Forget the keys of a scope and of those within it, and return the segments to free."""
        scopes = self._scopes_within(outer)
        if self.memory:
            for scope in self.memory.remove_needs(lambda scope: scope[: len(outer)] == outer):
                self.ledger.put(("needs", scope), None)
        return tuple(
            segment for scope in scopes for segment in self.delete(scope, list(self._records[scope]))
        )

    def delete(self, scope: Scope, names: Collection[Name]) -> tuple[int, ...]:
        """As `remove`, for some keys."""
        if not names:
            return ()
        layouts = [self._records[scope].pop(name).layout for name in names]
        self._unused.difference_update((scope, name) for name in names)
        self._count -= len(layouts)
        for name in names:
            self.ledger.put(("key", scope, name), None)
        if not self._records[scope]:
            del self._records[scope]
        if self.memory:
            self.memory.remove_keys(scope, layouts)
        return tuple(segment for layout in layouts for segment in self.placer.remove(scope, layout))

    def end_job(self, closed: Iterable[ClosedRange]) -> tuple[list[int], list[ClosedRange]]:
        """Keep the keys that have a value and are not scratch, as if from `init`.

        Return the segments to free, and the pieces of the keys whose last round is only half closed.
        """
        rounds: defaultdict[int, RangeMap[int]] = defaultdict(lambda: RangeMap(KEY_VALUES_MAX, NO_VALUE))
        for segment, lo, hi, round in closed:
            rounds[segment].assign(lo, hi, round)
        freed: list[int] = []
        undo: list[ClosedRange] = []
        for scope, own in [(scope, own) for scope, own in self._records.items() if not is_model_scope(scope)]:
            for name, (_, layout, rank) in list(own.items()):
                pieces = layout.pieces
                found = {round for one in pieces for round in rounds[one.segment].within(one.lo, one.hi)}
                if layout.scratch or NO_VALUE in found:
                    freed += self.delete(scope, [name])
                    continue
                own[name] = KeyRecord(scope, layout._replace(initialised=True, inherited=True), rank)
                self._unused.add((scope, name))
                if len(found) > 1:
                    undo += [ClosedRange(one.segment, one.lo, one.hi, min(found)) for one in pieces]
        if self.memory:
            self.memory.remove_needs(lambda scope: scope not in self._records)
        return freed, undo

    def _scopes_within(self, outer: Scope) -> list[Scope]:
        return [scope for scope in self._records if scope[: len(outer)] == outer]

    def _check(self, rank: int, scope: Scope, intent: Intent, spec: Spec) -> bool:
        """Return whether the key exists."""
        record = self._records.get(scope, {}).get(spec.name)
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
                raise Conflict(
                    f"{key_text(scope, spec.name)}: rank {record.rank} passed {spec_text(known)}, but rank "
                    f"{rank} passed {spec_text(spec)}. All workers must use the same shape and dtype."
                )
            raise Mismatch(mismatch_text(scope, rank, known, spec))
        return True
