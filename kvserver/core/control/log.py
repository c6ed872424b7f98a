"""The log of records. The coordinator's lasting state changes only by appending to it, or removing from it.

Each part of the coordinator says how to apply the records of its kind. With replicas, all shards hold a copy
of the log, and a restarted coordinator rebuilds its state by appending the records of that copy. A record
replaces the earlier one of the same name, so the log grows only as the state does.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

from kvserver.wire.records import CounterRecord, Record, pack_record, record_name
from kvserver.wire.replicas import LogEntries, LogEntry

R = TypeVar("R", bound=Record)


class RecordLog:
    def __init__(self, is_replicated: bool = False) -> None:
        self.is_replicated = is_replicated
        self.serial = 0
        """It rises with each batch of changes, so of two copies the newer has the higher serial."""
        self.counters = Counter[str]()
        self._appliers: dict[type, Callable[[Any], None]] = {CounterRecord: self._apply_counter}
        self._removers: dict[type, Callable[[Any], None]] = {}
        self._entries: dict[bytes, bytes] = {}
        self._changes: dict[bytes, bytes] = {}

    @property
    def has_changes(self) -> bool:
        return bool(self._changes)

    def on(
        self, kind: type[R], apply: Callable[[R], None], remove: Callable[[R], None] | None = None
    ) -> None:
        """Say what a record of this kind does to the state, and what its removal does."""
        self._appliers[kind] = apply
        if remove is not None:
            self._removers[kind] = remove

    def append(self, record: Record) -> None:
        if self.is_replicated:
            name = record_name(record)
            self._entries[name] = self._changes[name] = pack_record(record)
        self._appliers[type(record)](record)

    def remove(self, record: Record) -> None:
        if self.is_replicated and self._entries.pop(name := record_name(record), b""):
            self._changes[name] = b""
        if remove := self._removers.get(type(record)):
            remove(record)

    def next_number(self, counter: str) -> int:
        """Count from 1. No coordinator of this store gives a number out twice."""
        self.append(CounterRecord(counter, self.counters[counter] + 1))
        return self.counters[counter]

    def take_changes(self) -> LogEntries:
        changes, self._changes = self._changes, {}
        self.serial += 1
        return LogEntries(self.serial, tuple(LogEntry(*entry) for entry in changes.items()))

    def whole(self) -> LogEntries:
        return LogEntries(self.serial, tuple(LogEntry(*entry) for entry in self._entries.items()), whole=True)

    def _apply_counter(self, record: CounterRecord) -> None:
        self.counters[record.counter] = record.value
