"""A sender's links, and which of them leads to each segment."""

from kvserver.core.link.flow_control import Link
from kvserver.core.link.window import BACKGROUND_QUEUE_S, Window
from kvserver.core.worker.owners import End
from kvserver.core.worker.requests import Request
from kvserver.limits import FIRST_CLIENT
from kvserver.wire.control import Start
from kvserver.wire.replicas import Placement, ReplicaSet, Route

# An idle link under this number has the byte counts of those that are gone.
_RETIRED = -1


class Routing:
    def __init__(self) -> None:
        self.links: dict[int, Link] = {}
        """By the number of the shard."""
        self.to_owners: dict[End, Link] = {}
        self._network = Window()
        self._replica_sets: dict[int, ReplicaSet] = {}

    def connect(self, start: Start) -> None:
        if start.rank >= FIRST_CLIENT:
            self._network.target_s = BACKGROUND_QUEUE_S
        self._add(start.routes)

    def all_links(self) -> list[Link]:
        return [*self.links.values(), *self.to_owners.values()]

    def link_to(self, peer: int | End) -> Link | None:
        return self.to_owners.get(peer) if isinstance(peer, End) else self.links.get(peer)

    def is_sending(self) -> bool:
        return bool(self._network.inflight_bytes) or any(
            one.window.inflight_bytes for one in self.links.values()
        )

    def is_remote(self, link: Link) -> bool:
        return link.window is self._network

    def term(self, segment: int) -> int:
        return self._replica_sets[segment].term if segment in self._replica_sets else 0

    def link(self, request: Request) -> Link | None:
        """None if the segment has been freed, and the shard that had it is gone."""
        if request.owner:
            return self.to_owners[request.owner]
        moved = self._replica_sets.get(request.piece.segment)
        return self.links.get(request.piece.server if moved is None else moved.primary)

    def leaving(self, routes: tuple[Route, ...]) -> list[Link]:
        staying = {_RETIRED, *(route.number for route in routes)}
        return [link for number, link in self.links.items() if routes and number not in staying]

    def move(self, placement: Placement) -> set[int]:
        """Return the segments whose open requests must be sent again."""
        latest = {one.segment: one for one in placement.replica_sets}
        moved = {segment for segment, one in latest.items() if one.term != self.term(segment)}
        freed = placement.freed_among(self._replica_sets)
        self._replica_sets.update(latest)
        for segment in freed:
            self._replica_sets.pop(segment, None)
        return moved | freed

    def reroute(self, routes: tuple[Route, ...]) -> None:
        self._add(routes)
        for number in self.links.keys() - {_RETIRED, *(route.number for route in routes)}:
            link, retired = self.links.pop(number), self.links.setdefault(_RETIRED, Link(Window()))
            link.discard()
            retired.add_totals(link)

    def _add(self, routes: tuple[Route, ...]) -> None:
        for route in routes:
            if route.number not in self.links:
                window = Window(ring_bytes=route.ring_bytes) if route.near else self._network
                self.links[route.number] = Link(window)
        self._network.links = sum(not route.near for route in routes)
