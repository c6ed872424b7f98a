"""The coordinator's list of keys. It places each once, and checks that workers agree on shape and dtype."""

import copy
from typing import NamedTuple

from kvserver.core.control.memory_budget import MemoryBudget
from kvserver.core.names import in_scope, key_text, mismatch_text, spec_text, unknown_key
from kvserver.core.placement import Placer, slots
from kvserver.errors import KVStoreError, Mismatch, ProtocolError
from kvserver.limits import KEY_DIMENSIONS_MAX, KEY_VALUES_MAX, KEYS_MAX
from kvserver.wire.control import Declare, Intent, Layout, Listing, MemoryNeeds, Name, Scope, Spec
from kvserver.wire.dtypes import DTYPE_NAMES


class Conflict(Exception):
    """Two workers introduced a key with different shapes or dtypes.

    This ends the job: neither takes precedence, and one of them has already begun a round.
    """


class _Record(NamedTuple):
    layout: Layout
    rank: int


class Catalog:
    def __init__(self, placer: Placer, memory: MemoryBudget | None = None) -> None:
        """`memory` is given if a server has a limit."""
        self.placer = placer
        self._memory = memory
        self._records: dict[Scope, dict[Name, _Record]] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def listing(self) -> tuple[Listing, ...]:
        return tuple(
            Listing(scope, record.layout.spec)
            for scope, own in self._records.items()
            for record in own.values()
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
        if new and self._memory:
            tentative = self.placer.copy()
            layouts = [Layout(spec, False, tentative.place(scope, spec)) for spec in new.values()]
            largest = max(new.values(), key=slots)
            what = f"{key_text(scope, largest.name)} of {spec_text(largest)}"
            what += f", with {len(new) - 1:,} more," * (len(new) > 1)
            (copy.copy(self._memory) if waits else self._memory).add_keys(scope, layouts, what)
        if waits:
            return None
        records = self._records.setdefault(scope, {})
        for name, spec in new.items():
            records[name] = _Record(Layout(spec, intent is Intent.INIT, self.placer.place(scope, spec)), rank)
        self._count += len(new)
        return tuple(records[spec.name].layout for spec in request.specs)

    def reserve(self, scope: Scope, needs: MemoryNeeds) -> None:
        if self._memory:
            self._memory.add_needs(
                scope, needs, f"the state of the optimizer or compression{in_scope(scope)}"
            )

    def remove(self, outer: Scope) -> tuple[int, ...]:
        """Forget the keys of a scope and of those within it, and return their segments."""
        segments: set[int] = set()
        for scope in [scope for scope in self._records if scope[: len(outer)] == outer]:
            for layout, _ in self._records.pop(scope).values():
                self.placer.remove(scope, layout)
                self._count -= 1
                segments.update(piece.segment for piece in layout.pieces)
        if self._memory:
            self._memory.remove(outer)
        return tuple(sorted(segments))

    def _check(self, rank: int, scope: Scope, intent: Intent, spec: Spec) -> bool:
        """Return whether the key exists."""
        record = self._records.get(scope, {}).get(spec.name)
        if record is None:
            if intent is Intent.LOOK_UP or not spec.dtype:
                raise unknown_key(scope, spec.name, rank)
            if (
                spec.dtype not in DTYPE_NAMES
                or len(spec.shape) > KEY_DIMENSIONS_MAX
                or any(length < 0 for length in spec.shape)
                or (spec.sparse and not all(spec.shape or [0]))
            ):
                raise ProtocolError(f"a key of {spec_text(spec)}")
            if slots(spec) > KEY_VALUES_MAX:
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
