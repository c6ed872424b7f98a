"""Where a coordinator stands among those that run one store in turn: whom it follows, and when it retires."""

import logging

from kvserver.core.control.members import Peer
from kvserver.core.control.recovery.fencing import why_not_take_over
from kvserver.core.control.recovery.rejoining import Rejoining
from kvserver.core.control.store.store import Store
from kvserver.errors import Mismatch, ServerLost
from kvserver.wire.control import Control, Fail, Leave, Stop
from kvserver.wire.records import Fence, Lineage, StoreRecord

logger = logging.getLogger("kvserver")


class Succession:
    def __init__(self, store: Store, began_ns: int, fence: Fence | None) -> None:
        """`began_ns` is the Unix time, and `fence` is that of the last coordinator on this machine."""
        self.lineage, store.log.serial = Lineage(began_ns, began_ns), began_ns
        self.fence = fence
        """It must be on the disk before any message leaves that was decided after it changed."""
        self.has_taken_over = False
        self.may_be_cut_off = False
        """The store has failed for the loss of members, which may go on under the next coordinator."""
        self._store = store
        self._has_had_own_shard = False
        store.log.on(Lineage, self._apply)

    def may_take_over(self, rejoining: Rejoining) -> bool | None:
        """None until it can tell. If it may not, the members that have come back are dismissed."""
        if problem := why_not_take_over(rejoining):
            if not rejoining.all_could_connect:
                return None
            # What is left of that store must not stop a new one from starting here.
            logger.warning("an earlier job cannot go on: %s", problem)
            for peer, returned in rejoining.returned.items():
                self.dismiss(peer, returned.messages, f"belongs to a job that cannot go on: {problem}")
            return False
        if rejoining.records(StoreRecord)[0].is_persistent != self._store.persistent:
            flag = "without" if self._store.persistent else "with"
            raise Mismatch(f"the other servers were started {flag} --persistent, so this one must be too")
        return True

    def dismiss(self, peer: Peer, messages: list[Control], how: str) -> None:
        # A worker that has left may be waiting to hear that its job is on the disk, which nobody knows now.
        has_left = not self._store.durable and any(isinstance(message, Leave) for message in messages)
        self._store.outbox.send(peer, Stop() if has_left else Fail.of(ServerLost(f"this process {how}")))

    def update_fence(self, *, has_told_of_gone: bool, has_ended: bool) -> None:
        """A shard that has gone stays in the fence until the others know, since nothing has gone on yet."""
        shards = {shard.peer for shard in self._store.servers.shards}
        if self.fence and self.fence.lineage == self.lineage and not has_told_of_gone:
            shards.update(self.fence.shards)
        self.fence = Fence(self.lineage, tuple(sorted(shards)), has_ended and not self.may_be_cut_off)

    def has_handed_over(self) -> bool:
        """Whether the coordinator's own server has left, and the others have all that they need."""
        has_own_shard = any(shard.hello.coordinates for shard in self._store.servers.shards)
        self._has_had_own_shard |= has_own_shard
        return self._has_had_own_shard and not has_own_shard and self._store.is_committed

    def _apply(self, record: Lineage) -> None:
        self.lineage = record
