"""A relay: a shard that serves one host's workers, and a connection upstream to the servers."""

from kvserver.core.relay.rounds import RelayRounds
from kvserver.core.relay.upstream import Upstream
from kvserver.core.shard.contents.updates import Updates
from kvserver.core.shard.shard import Shard
from kvserver.wire.control import Control, Left, Probe, Start
from kvserver.wire.keys import Free
from kvserver.wire.replicas import CanResend, Placement


class Relay:
    def __init__(self, updates: Updates) -> None:
        self.upstream = upstream = Upstream()
        self.shard = Shard(updates, lambda contents, everyone: RelayRounds(contents, everyone, upstream))
        self._leaving: list[int] = []
        """Workers that have left. The servers are told only once they have received those workers' pushes."""

    @property
    def waits_on_time(self) -> bool:
        return self.shard.waits_on_time or self.upstream.transfers.waits_on_time

    def receive_control(self, message: Control) -> Control | None:
        """Handle a message from the coordinator, and return the reply if it needs one."""
        match message:
            case Start():
                self.upstream.transfers.connect(message)
                self.shard.backup.can_rejoin = message.replicated
                return None
            case Placement():
                self.upstream.transfers.place(message)
                self.upstream.report_changes()
                return None
            case Probe():
                return self.shard.report(self.upstream.transfers.links.values())
            case Left(rank):
                self._leaving.append(rank)
            case Free(segments):
                self.upstream.transfers.forget(segments)
        return self.shard.receive_control(message)

    def drain_control(self) -> list[Control]:
        ready = [CanResend()] if self.upstream.transfers.has_begun_buffering() else []
        return [*self.shard.drain_control(), *ready, *self._departures()]

    def _departures(self) -> list[Control]:
        if not self._leaving or self.upstream.has_undelivered:
            return []
        segments = [one.rounds for one in self.shard.segments.values() if isinstance(one.rounds, RelayRounds)]
        left = [rank for rank in self._leaving if not any(one.holds_push_of(rank) for one in segments)]
        self._leaving = [rank for rank in self._leaving if rank not in left]
        return [Left(rank) for rank in left]
