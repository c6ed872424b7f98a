"""A piece of a published model: its bytes, and the patches of its recent versions. It has no rounds.

A patch is applied to the bytes when the next one arrives, which proves that it was committed. So a publisher
that dies halfway changes nothing. A reader of the bytes may get a mix of versions, which it makes exact with
the patches since it began.
"""

from collections.abc import Sequence

from kvserver.core.shard.contents.contents import Contents
from kvserver.core.shard.contents.updates import Updates
from kvserver.errors import ProtocolError, UnknownKey
from kvserver.wire import patches
from kvserver.wire.data import Op, Open, Pull, Want
from kvserver.wire.dtypes import Buffer, from_bytes
from kvserver.wire.pages import Page


class ModelBytes(Contents):
    def __init__(self, spec: Open, updates: Updates) -> None:
        super().__init__(spec, updates)
        self.patches: dict[int, bytes] = {}
        self._applied = 0

    def write(self, op: Op, lo: int, hi: int, data: Buffer) -> None:
        piece = self.stored[lo:hi]
        if op is Op.WRITE:
            self._will_change(lo, hi)
            piece[:] = from_bytes(data, piece.dtype, piece.size)
            return
        if op is not Op.PATCH:
            raise ProtocolError(f"a {op.name.lower()} of a published model")
        serial, parent, oldest_needed = patches.header_of(data)
        if parent > self._applied and parent in self.patches:
            self._will_change(lo, hi)
            patches.apply(self.patches[parent], piece)
            self._applied = parent
        self.patches = {one: patch for one, patch in self.patches.items() if one >= oldest_needed}
        self.patches[serial] = bytes(data)

    def answer(
        self, sender: int, pull: Pull, has_data: bool, ranges: Sequence[tuple[int, int]] = ()
    ) -> Buffer:
        if pull.want is not Want.PATCH or pull.clock not in self.patches:
            raise UnknownKey("the servers no longer have that version")
        return self.patches[pull.clock]

    def replica_pages(self) -> list[Page]:
        return [Page(facts={"patches": list(self.patches.items()), "applied": self._applied})]

    def load(self, page: Page) -> None:
        if "patches" in page.facts:
            self.patches, self._applied = dict(page.facts["patches"]), page.facts["applied"]
        else:
            super().load(page)
