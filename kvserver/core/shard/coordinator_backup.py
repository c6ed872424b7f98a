"""What a shard holds for a restarted coordinator: a copy of its log, and the reports that it may lack."""

from kvserver.errors import ServerLost
from kvserver.wire.control import Control, Fail
from kvserver.wire.replicas import LogEntries, LogEntry, Rejoin


class CoordinatorBackup:
    def __init__(self) -> None:
        self.can_rejoin = False
        self._serial = 0
        self._log: dict[bytes, bytes] = {}
        self._reports: list[tuple[int | None, Control]] = []

    def append(self, changes: LogEntries) -> None:
        if changes.whole:
            self.can_rejoin, self._log = True, {}
        for name, value in changes.entries:
            if value:
                self._log[name] = value
            else:
                self._log.pop(name, None)
        self._serial = changes.serial

    def note_sent(self, message: Control, job: int | None) -> None:
        if self.can_rejoin:
            self._reports.append((job, message))

    def rejoin(self, job: int | None) -> list[Control]:
        """An error in an earlier job must not end the present one."""
        reports = [
            one
            for own, one in self._reports
            if own == job or not isinstance(one, Fail) or one.kind == ServerLost.__name__
        ]
        log = LogEntries(self._serial, tuple(LogEntry(*entry) for entry in self._log.items()), whole=True)
        return [Rejoin(1 + len(reports), job=job), log, *reports]
