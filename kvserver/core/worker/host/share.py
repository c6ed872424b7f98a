"""One worker's share of its host's sums: a shard for the host's workers, with the servers behind it."""

from kvserver.core.link.flow_control import Link
from kvserver.core.names import mask_of
from kvserver.core.shard.contents.contents import Contents
from kvserver.core.shard.contents.updates import Updates
from kvserver.core.shard.rounds.rounds import ClosingRule
from kvserver.core.shard.shard import Shard
from kvserver.core.worker.host.rounds import HostRounds
from kvserver.core.worker.host.upstream import Upstream
from kvserver.core.worker.owners import Owners
from kvserver.wire.control import Serve
from kvserver.wire.data import Batch


class Share:
    def __init__(
        self, owners: Owners, upstream: Upstream, updates: Updates, ring_bytes: int, *, elastic: bool
    ) -> None:
        self.owners = owners
        self.upstream = upstream
        self.is_closed = False
        """It takes no more requests, and only sends the results that it has."""
        members, closing = owners.members, ClosingRule.SURVIVORS if elastic else ClosingRule.ALL

        def new_rounds(contents: Contents, ranks: int) -> HostRounds:
            return HostRounds(contents, ranks & mask_of(members), closing, upstream)

        self.shard = Shard(updates, new_rounds)
        self.shard.receive_control(
            Serve(0, 0, members, False, False, None, ring_bytes=ring_bytes, admitted=members)
        )
        self.links: dict[int, Link] = dict(self.shard.links)
        """To the workers that are still connected."""

    @property
    def has_work(self) -> bool:
        return self.upstream.has_work or not self.links

    def receive(self, sender: int, batch: Batch, now_s: float) -> None:
        if sender in self.links:
            self.shard.receive(sender, batch._replace(entries=[]) if self.is_closed else batch, now_s)

    def drain(self, now_s: float) -> list[tuple[int, Batch]]:
        self.upstream.report_changes()
        return [(number, batch) for number, batch in self.shard.drain(now_s) if number in self.links]

    def close(self) -> None:
        """It needs the worker's lock."""
        if not self.is_closed:
            self.is_closed, self.owners.are_open = True, False
            self.upstream.cancel()

    def drop_finished(self) -> list[int]:
        """Once it is closed: drop the links that have delivered all of their results, and return those."""
        finished = [number for number, link in self.links.items() if self.is_closed and link.idle]
        for number in finished:
            self.drop(number)
        return finished

    def drop(self, number: int) -> None:
        if link := self.links.pop(number, None):
            link.discard()
