"""Holds the coordinator's messages back until the servers have confirmed all that those depend on.

So nobody acts on a decision that a later coordinator would not find in the books, and no worker reaches a
server that has not heard of its new segments. The order of the messages is kept.
"""

from collections import deque
from collections.abc import Iterable

from kvserver.core.control.ledger import Ledger
from kvserver.core.control.membership import Membership, Peer
from kvserver.wire.control import Control, Fail, Ping, Status, Stop
from kvserver.wire.replicas import Books

Mail = list[tuple[Peer, Control]]
_URGENT = (Ping, Fail, Status)


class Gate:
    def __init__(self, members: Membership, ledger: Ledger) -> None:
        self.serial = 0
        self._members = members
        self._ledger = ledger
        self._held: deque[tuple[Peer, Control] | None] = deque()
        """At a None, the servers must first confirm what has gone before."""
        self._owed: dict[Peer, int] = {}
        self._informed: set[Peer] = set()
        self._gone_told = 0

    @property
    def is_open(self) -> bool:
        return not (self._held or self._owed or self._ledger.has_changes)

    @property
    def has_agreed_on_gone(self) -> bool:
        """Whether the servers that are left know of all that have gone. Until then, the job stands still."""
        return self._gone_told == len(self._members.gone_shards)

    def confirm(self, peer: Peer, serial: int) -> None:
        if self._owed.get(peer) == serial:
            del self._owed[peer]

    def forget(self, peer: Peer) -> None:
        self._owed.pop(peer, None)
        self._informed.discard(peer)

    def last_words(self) -> Mail:
        """The job is over. Return what is held back for those who wait to be let go."""
        held, self._held = self._held, deque()
        return [item for item in held if item and isinstance(item[1], Stop)]

    def pass_on(self, stages: Iterable[Mail], then: Mail) -> Mail:
        """Return what may be sent now. The servers confirm each of the `stages` before what follows."""
        mail = [item for item in then if isinstance(item[1], _URGENT)] + self._write_books()
        mail += self._tell_workers_of_gone()
        for stage in filter(None, stages):
            self._held += [*stage, None]
        self._held += [item for item in then if not isinstance(item[1], _URGENT)]
        while self._held and not self._owed:
            item = self._held.popleft()
            mail += [item] if item else self._ask(dict.fromkeys([*self._shards(), *self._relays()], Books(0)))
        return mail

    def _write_books(self) -> Mail:
        ledger, books = self._ledger, {}
        if not ledger.is_kept:
            return []
        lines = ledger.take_changes()
        for peer in self._shards():
            if peer not in self._informed:
                self._informed.add(peer)
                books[peer] = Books(0, ledger.lines(), whole=True)
            elif lines:
                books[peer] = Books(0, lines)
        return self._ask(books)

    def _tell_workers_of_gone(self) -> Mail:
        """A server that was dropped while it was frozen may be all that a later coordinator finds."""
        members = self._members
        if self._owed or not self._ledger.is_kept or self.has_agreed_on_gone:
            return []
        self._gone_told, books = len(members.gone_shards), Books(0, gone=tuple(members.gone_shards))
        return self._ask({worker.peer: books for worker in members.present_workers})

    def _relays(self) -> Iterable[Peer]:
        return [relay.peer for relay in self._members.relays if relay.present]

    def _shards(self) -> Iterable[Peer]:
        return [shard.peer for shard in self._members.servers if shard.present and shard.number is not None]

    def _ask(self, books: dict[Peer, Books]) -> Mail:
        self.serial += bool(books)
        self._owed |= dict.fromkeys(books, self.serial)
        return [(peer, own._replace(serial=self.serial)) for peer, own in books.items()]
