"""What a worker remembers for a coordinator that is started again.

The old one may have died with an answer sent to only some workers. Whatever came before one probe has reached
all workers by the next, since that waits for all reports. So two intervals between probes are enough.
"""

from collections.abc import Iterable

from kvserver.wire import control
from kvserver.wire.control import Control
from kvserver.wire.keys import GiveBack, Release, Scope
from kvserver.wire.replicas import Rejoin, Unreachable


class RecentAnswers:
    def __init__(self) -> None:
        self._recent: list[Control] = []
        self._earlier: list[Control] = []
        self._latest: dict[object, Control] = {}
        self._syncs: dict[Scope, int] = {}

    def note_received(self, message: Control) -> None:
        match message:
            case control.Gathered() | control.SyncBarrierDone(everyone=True):
                self._recent.append(message)
            case control.Resumed():
                self._recent.append(message._replace(keys=()))
            case control.Roster():
                self._latest[type(message)] = message
            case control.SyncAnnounced(scope, number):
                self._syncs[scope] = max(number, self._syncs.get(scope, 0))

    def note_sent(self, message: Control) -> None:
        match message:
            case Release(outer):
                self._recent.append(message)
                self._syncs = {one: sync for one, sync in self._syncs.items() if one[: len(outer)] != outer}
            case GiveBack():
                self._recent.append(message)
            case control.Fail() | control.Leave() | Unreachable():
                self._latest[type(message), message] = message
            case control.AnnounceSync():
                self.note_received(control.SyncAnnounced(*message))

    def note_probe(self) -> None:
        self._earlier, self._recent = self._recent, []

    def rejoin(self, requests: Iterable[Control], *, entered: bool) -> list[Control]:
        self._earlier, self._recent = [], self._earlier + self._recent
        syncs = [control.AnnounceSync(*sync) for sync in self._syncs.items()]
        messages = [*syncs, *requests, *self._recent, *self._latest.values()]
        return [Rejoin(len(messages), entered), *messages]
