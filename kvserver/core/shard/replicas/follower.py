"""A shard's work as a replica: it applies each primary's changes in order, and says so."""

from collections.abc import Callable
from dataclasses import dataclass

from kvserver.core.link.flow_control import Link
from kvserver.core.link.window import Window
from kvserver.core.shard.contents.tables.row_store import OutOfRoom
from kvserver.core.shard.segment import FILLING
from kvserver.core.shard.segments import Segments
from kvserver.errors import KVStoreError, ProtocolError
from kvserver.wire.control import Control, Fail
from kvserver.wire.data import Applied, Batch, Change, ChangeKind, Open
from kvserver.wire.replicas import NoRoom, Replica


@dataclass
class _Followed:
    serial: int
    applied: int = 0
    has_failed: bool = False


class Follower:
    def __init__(self, segments: Segments, report: Callable[[Control], None]) -> None:
        self.links: dict[int, Link] = {}
        """To the primaries, by their numbers."""
        self._segments = segments
        self._report = report
        self._followed: dict[int, _Followed] = {}

    def follow(self, number: int, primary: int, replica: Replica) -> None:
        if number in self._followed and self._followed[number].serial == replica.serial:
            return
        if not replica.complete:
            self._segments.discard(number)
        self._followed[number] = _Followed(replica.serial)
        self.links.setdefault(primary, Link(Window())).notify(Applied(number, replica.serial, 0))

    def stop(self, number: int) -> None:
        """An old primary then waits for ever, so it can change nothing that anyone sees."""
        self._followed.pop(number, None)

    def receive(self, shard: int, batch: Batch, now_s: float) -> None:
        if (link := self.links.get(shard)) is None:
            return
        link.receive(batch, now_s)
        changed = {}
        for entry in link.entries(batch):
            if not isinstance(entry, Open | Change):
                raise ProtocolError(f"a replica does not take {type(entry).__name__}")
            followed = self._followed.get(entry.segment)
            if followed is None or followed.serial != (entry.term if isinstance(entry, Open) else entry.id):
                continue
            if isinstance(entry, Open) or entry.kind in FILLING:
                self._fill(entry, followed.serial)
            elif not followed.has_failed:
                self._apply(entry, followed)
                changed[entry.segment] = followed
        for number, followed in changed.items():
            link.notify(Applied(number, followed.serial, followed.applied))

    def _fill(self, entry: Open | Change, serial: int) -> None:
        try:
            if isinstance(entry, Open):
                self._segments.open(entry)
            else:
                self._segments[entry.segment].fill(entry)
        except (OutOfRoom, MemoryError):
            self.stop(entry.segment)
            self._segments.discard(entry.segment)
            self._report(NoRoom(entry.segment, serial))

    def _apply(self, change: Change, followed: _Followed) -> None:
        try:
            if change.kind is not ChangeKind.FILLED:
                segment, data = self._segments[change.segment], change.data
                segment.apply(change, segment.contents.unpack(change, data or b"") if change.dtype else None)
            followed.applied += 1
        except (KVStoreError, MemoryError) as error:
            # The job ends, and the primary must stop waiting. Nobody has seen the change that failed.
            followed.has_failed = True
            self._report(Fail.of(error))
            self._report(NoRoom(change.segment, change.id))
