"""The coordinator's books. In a job with replicas every server keeps them, and nothing else does."""

import msgpack

from kvserver.wire.books import Record, Tally, pack_record
from kvserver.wire.replicas import Line


class Ledger:
    def __init__(self, is_kept: bool = False) -> None:
        self.is_kept = is_kept
        self.tallies: dict[str, int] = {}
        self._lines: dict[bytes, bytes] = {}
        self._changes: dict[bytes, bytes] = {}

    @property
    def has_changes(self) -> bool:
        return bool(self._changes)

    def put(self, name: tuple[object, ...], record: Record | None) -> None:
        """None removes the record."""
        if not self.is_kept:
            return
        key, value = msgpack.packb(name), b"" if record is None else pack_record(record)
        if self._lines.get(key, b"") != value:
            self._changes[key] = self._lines[key] = value
            if not value:
                del self._lines[key]

    def take_number(self, kind: str) -> int:
        """The next from 1 on. No coordinator of this job gives it out again."""
        self.set_tally(kind, self.tallies.get(kind, 0) + 1)
        return self.tallies[kind]

    def set_tally(self, kind: str, used: int) -> None:
        self.tallies[kind] = used
        self.put(("tally", kind), Tally(kind, used))

    def take_changes(self) -> tuple[Line, ...]:
        changes, self._changes = self._changes, {}
        return tuple(Line(*line) for line in changes.items())

    def lines(self) -> tuple[Line, ...]:
        return tuple(Line(*line) for line in self._lines.items())
