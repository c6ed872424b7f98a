"""The coordinator's outgoing messages, and the confirmations that some of them have to wait for.

A member answers `Confirm` once it has handled all that came before it. A member that is lost meanwhile is not
waited for. Heartbeats, errors and the status never wait.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterable

from kvserver.core.control.members import AnyMember, Peer
from kvserver.wire.control import Confirm, Control, Fail, Ping, Status, Stop

Mail = list[tuple[Peer, Control]]
_NEVER_WAIT = (Ping, Fail, Status)


class Outbox:
    def __init__(self) -> None:
        self._mail: Mail = []
        self._urgent: Mail = []
        self._stages: deque[tuple[Mail, Iterable[AnyMember]]] = deque()
        self._serials = itertools.count()
        self._awaited: dict[int, dict[Peer, AnyMember]] = {}
        """By the serial of a `Confirm`, the members that have yet to answer it."""
        self._blocking: set[int] = set()
        self._actions: dict[int, Callable[[], None]] = {}

    @property
    def is_blocked(self) -> bool:
        if self._blocking:
            self._blocking = {serial for serial in self._blocking if not self._take_if_confirmed(serial)}
        return bool(self._blocking)

    @property
    def is_holding(self) -> bool:
        return self.is_blocked or bool(self._stages)

    def send(self, peer: Peer, message: Control) -> None:
        (self._urgent if isinstance(message, _NEVER_WAIT) else self._mail).append((peer, message))

    def tell(self, members: Iterable[AnyMember], message: Control) -> None:
        for member in members:
            if member.present:
                self.send(member.peer, message)

    def after_confirmation(self, members: Iterable[AnyMember], action: Callable[[], None]) -> None:
        """Run `action` once these have handled all that has been sent so far. Other messages do not wait."""
        self._actions[serial := next(self._serials)] = action
        self._mail += self._ask(serial, members)

    def confirm(self, peer: Peer, serial: int) -> None:
        self._awaited.get(serial, {}).pop(peer, None)

    def run_confirmed_actions(self) -> None:
        for serial in list(self._actions):
            if self._take_if_confirmed(serial):
                self._actions.pop(serial)()

    def block_on(self, members: Iterable[AnyMember]) -> Mail:
        """Release nothing more until these have answered the messages that this returns."""
        if mail := self._ask(serial := next(self._serials), members):
            self._blocking.add(serial)
        else:
            del self._awaited[serial]
        return mail

    def queue(self, stages: Iterable[tuple[Mail, Iterable[AnyMember]]]) -> None:
        """Queue each stage's messages, with who must confirm them, then all that was given to `send`."""
        self._stages += [*stages, (self._mail, ())]
        self._mail = []

    def release(self) -> Mail:
        mail: Mail = []
        while self._stages and not self.is_blocked:
            messages, confirming = self._stages.popleft()
            mail += messages + self.block_on(confirming) if confirming else messages
        return mail

    def take_urgent(self) -> Mail:
        urgent, self._urgent = self._urgent, []
        return urgent

    def take_stops(self) -> Mail:
        """Drop all that is queued, since the store has ended, but let go of those who wait to exit."""
        self.queue([])
        stages, self._stages = self._stages, deque()
        return [item for mail, _ in stages for item in mail if isinstance(item[1], Stop)]

    def _ask(self, serial: int, members: Iterable[AnyMember]) -> Mail:
        awaited = self._awaited[serial] = {member.peer: member for member in members if member.present}
        return [(peer, Confirm(serial)) for peer in awaited]

    def _take_if_confirmed(self, serial: int) -> bool:
        if any(member.present for member in self._awaited[serial].values()):
            return False
        del self._awaited[serial]
        return True
