"""A worker's part in its host's sums: it begins and ends its shares, and passes them their messages.

Each worker sends each part of a push to the neighbour that owns it, or to itself. The owner sends the sum to
the servers, as a push for all of the host's ranks, and passes the result back.

All that can go wrong has one remedy. When any of the workers leaves or is lost, every share closes: it sends
the results that it has, and hangs up. Each worker then repeats its open requests to the servers, which skip
what a sum has brought them already. An elastic job begins new shares at its next step boundary.

Only the driver's thread calls it, except for `close` and `note_changes`. `receive`, `hung_up` and `drain`,
which does the adding, need no lock.
"""

from typing import NamedTuple

from kvserver.core.link.flow_control import Link
from kvserver.core.shard.contents.updates import Updates
from kvserver.core.worker.host.share import Share
from kvserver.core.worker.host.upstream import Upstream
from kvserver.core.worker.operations import Call
from kvserver.core.worker.owners import End, Owners
from kvserver.core.worker.transfers import Transfers
from kvserver.limits import MIB
from kvserver.wire.control import Neighbour
from kvserver.wire.data import Batch
from kvserver.wire.keys import Free

# A worker's rings take about this much shared memory each way, and at most a quarter of it each.
# Its common ring is one more.
_RINGS_BYTES = 64 * MIB
_PAGE_BYTES = 4096


class Dial(NamedTuple):
    neighbour: Neighbour
    ring_bytes: int


Outgoing = tuple[End, Batch | Dial | None]
"""A batch to send, a connection to make, or None to hang up."""


class HostSums:
    def __init__(self, transfers: Transfers, updates: Updates) -> None:
        self.members: tuple[int, ...] = ()
        """The numbers of the workers with which this one last began to sum, its own included."""
        self.shares: dict[int, Share] = {}
        """By generation. All but the last are closed."""
        self._transfers = transfers
        self._updates = updates
        self._generation = -1
        self._gone: set[int] = set()
        self._arrivals: list[tuple[End, Batch, float]] = []
        self._lost: list[End] = []
        """These two keep what is for a generation that this worker has yet to hear of."""
        self._outbox: list[Outgoing] = []

    @property
    def is_active(self) -> bool:
        return bool(self.shares or self._transfers.to_owners)

    @property
    def has_work(self) -> bool:
        """While it does, `advance` and `drain` must be called again at once."""
        return bool(self._outbox) or any(share.has_work for share in self.shares.values())

    @property
    def waits_on_time(self) -> bool:
        return any(share.shard.waits_on_time and not share.is_closed for share in self.shares.values())

    def links(self) -> list[Link]:
        return [link for share in self.shares.values() for link in share.links.values()]

    def awaited(self) -> tuple[int, ...]:
        """The neighbours for whose pushes a sum is waiting."""
        share = self.shares.get(self._generation)
        return share.shard.report().awaited if share and not share.is_closed else ()

    def regroup(self, generation: int, neighbours: tuple[Neighbour, ...], *, elastic: bool) -> None:
        """Sum with these from the next push on. They all do so at the same point of their scripts."""
        members = tuple(one.number for one in neighbours)
        if members == self.members or generation <= self._generation:
            return
        self.close()
        self.members, self._generation = members, generation
        if members:
            owners, size_bytes = (
                Owners(generation, members),
                _RINGS_BYTES // max(len(members), 4) // _PAGE_BYTES * _PAGE_BYTES,
            )
            upstream = Upstream(self._transfers)
            self.shares[generation] = Share(owners, upstream, self._updates, size_bytes, elastic=elastic)
            self._transfers.use_owners(owners, size_bytes)
            self._outbox += [
                (End(generation, one.number, False), Dial(one, size_bytes)) for one in neighbours
            ]
            for number in self._gone.intersection(members):
                self.note_gone(number)

    def close(self) -> None:
        for share in self.shares.values():
            share.owners.are_open = False

    def note_gone(self, number: int) -> None:
        """The coordinator has dropped a worker. If that is frozen, its connections are still open."""
        self._gone.add(number)
        generations = {*self.shares, *(end.generation for end in self._transfers.to_owners)}
        self._lost += [End(one, number, serves) for one in generations for serves in (False, True)]

    def free(self, message: Free) -> None:
        for share in self.shares.values():
            share.shard.receive_control(message)

    def note_changes(self, calls: list[Call]) -> None:
        for share in self.shares.values():
            share.upstream.note_changes(calls)

    def receive(self, end: End, batch: Batch, now_s: float) -> None:
        """Take a batch for this worker's share. Those from the other shares are replies like any other."""
        self._arrivals.append((end, batch, now_s))

    def hung_up(self, end: End) -> None:
        self._lost.append(end)

    def advance(self) -> None:
        """Call it before `Transfers.schedule`."""
        for end in [end for end in self._lost if end.generation <= self._generation]:
            self._lost.remove(end)
            self._lose(end)
        for generation, share in list(self.shares.items()):
            if not share.owners.are_open:
                share.close()
            share.upstream.hand_over()
            if not share.links:
                share.shard.segments.free(list(share.shard.segments))
                del self.shares[generation]

    def drain_connections(self) -> list[Outgoing]:
        """The connections to make and to end. Do so before sending what `Transfers.schedule` has returned."""
        changes, self._outbox = self._outbox, []
        return changes

    def drain(self, now_s: float) -> list[Outgoing]:
        arrivals, self._arrivals = self._arrivals, []
        for end, batch, arrived_s in arrivals:
            if share := self.shares.get(end.generation):
                share.receive(end.neighbour, batch, arrived_s)
            elif end.generation > self._generation:
                self._arrivals.append((end, batch, arrived_s))
        outgoing: list[Outgoing] = []
        for generation, share in self.shares.items():
            outgoing += [(End(generation, number, True), batch) for number, batch in share.drain(now_s)]
            outgoing += [(End(generation, number, True), None) for number in share.drop_finished()]
        return outgoing

    def _lose(self, end: End) -> None:
        share = self.shares.get(end.generation)
        if share and end.neighbour in share.owners.members:
            share.close()
        if not end.serves:
            self._transfers.lose_owner(end)
        elif share:
            share.drop(end.neighbour)
        self._outbox.append((end, None))
