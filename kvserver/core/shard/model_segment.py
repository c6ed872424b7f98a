"""A piece of a published model: its bytes, and the patches of its recent versions. It has no rounds.

A patch is applied to the bytes when the next one arrives, which proves that it was committed. So a publisher
that dies halfway changes nothing. A reader of the bytes may get a mix of versions, which it makes exact with
the patches since it began.
"""

from collections.abc import Mapping
from typing import Any

from kvserver.core.shard.readers import Outcome, PayloadReader, Reader
from kvserver.core.shard.sums import Contribution
from kvserver.core.shard.sync_segment import SyncSegment
from kvserver.core.shard.values import Values
from kvserver.errors import ProtocolError, UnknownKey
from kvserver.wire import patches
from kvserver.wire.data import NO_ROUND, Change, Op, Push, Want
from kvserver.wire.dtypes import from_bytes


class ModelSegment(SyncSegment):
    def __init__(self, values: Values) -> None:
        super().__init__(values, 0, deterministic=False)
        self._patches: dict[int, bytes] = {}
        self._applied = 0

    def contribute(self, ranks: int, push: Push, owned: bool) -> None:
        self._slices.check_range(push.lo, push.hi)
        if push.data is None or push.op not in (Op.WRITE, Op.PATCH):
            raise ProtocolError(f"a {push.op.name.lower()} of a published model")
        self._write(push)

    def apply(self, change: Change, total: Contribution | None) -> None:
        piece, data = self.values.stored[change.lo : change.hi], change.data or b""
        if change.op is Op.WRITE:
            piece[:] = from_bytes(data, piece.dtype, piece.size)
            return
        serial, parent, oldest_kept = patches.header_of(data)
        if parent > self._applied and parent in self._patches:
            patches.apply(self._patches[parent], piece)
            self._applied = parent
        self._patches = {one: patch for one, patch in self._patches.items() if one >= oldest_kept}
        self._patches[serial] = bytes(data)

    def _facts(self) -> dict[str, Any]:
        return {"patches": list(self._patches.items()), "applied": self._applied}

    def _take_facts(self, facts: Mapping[str, Any]) -> None:
        self._patches, self._applied = dict(facts["patches"]), facts["applied"]

    def _read(self, reader: Reader) -> None:
        pull = reader.pull
        self._slices.check_range(pull.lo, pull.hi)
        if isinstance(reader, PayloadReader):
            if pull.want is not Want.PATCH or pull.clock not in self._patches:
                reader.reject(pull.lo, pull.hi, UnknownKey.__name__, "that version is no longer kept")
                return
            reader.contents = self._patches[pull.clock]
        reader.offer(pull.lo, pull.hi, Outcome(NO_ROUND, 0.0, True))
