"""The step boundaries of an elastic job: the only points at which ranks change and new workers enter.

Rounds stop waiting for a lost worker at once, but it keeps its rank until the next boundary. A new worker
enters in two stages, so that a script can finish its step between them:

1. When all active workers have sent `Step`, they and the newcomers that have sent one get the new `Roster`.
2. If the roster has newcomers, each worker on it sends `Resume` once its rounds have closed. The servers are
   told to count the newcomers from now on, and when all have confirmed that, everyone gets `Resumed`.

Since no round is open when the servers hear of a newcomer, a push need not say which workers it expects.
"""

from collections import Counter
from collections.abc import Callable, Collection

from kvserver.core.control.collectives import PendingCollectives
from kvserver.core.control.membership import Membership, Peer
from kvserver.errors import ProtocolError
from kvserver.wire.control import Admit, BoundaryWanted, Control, KeyState, Pending, Resume, Resumed, Roster

_CHANGES_MAX = 8


class StepBoundaries:
    def __init__(
        self, members: Membership, collectives: PendingCollectives, send: Callable[[Peer, Control], None]
    ) -> None:
        self.generation = 0
        self.shortage = ""
        """What the job waits for, while it has too few workers to go on."""
        self._members = members
        self._collectives = collectives
        self._send = send
        self._roster = sorted(members.active)
        self._stepping: dict[int, int] = {}
        self._resuming: dict[int, Resume] = {}
        self._newcomers: tuple[int, ...] = ()
        self._keys: tuple[KeyState, ...] = ()
        self._unconfirmed: set[Peer] = set()
        self._changes: list[str] = []
        self._announced = False

    def announce_if_wanted(self) -> None:
        """Tell the workers, once, if the next boundary would change the members."""
        members = self._members
        if not self._announced and (self._changes or self._stepping.keys() - members.active):
            self._announced = True
            for number in members.active:
                self._send(members.workers[number].peer, BoundaryWanted())

    @property
    def has_waiters(self) -> bool:
        return not self._members.active.isdisjoint([*self._stepping, *self._resuming])

    def step(self, number: int, id: int) -> None:
        if number in self._roster and (
            self._unconfirmed or not self._members.active.issuperset(self._listed())
        ):
            raise ProtocolError(f"{self._members.workers[number]} stepped before admitting the newcomers")
        self._stepping[number] = id
        self.advance()

    def resume(self, number: int, request: Resume) -> None:
        if number not in self._roster or self._unconfirmed:
            raise ProtocolError(f"{self._members.workers[number]} resumes outside a step boundary")
        self._resuming[number] = request
        self.advance()

    def confirm(self, server: Peer) -> None:
        """The shard has admitted the newcomers, or is gone."""
        if server in self._unconfirmed:
            self._unconfirmed.remove(server)
            if not self._unconfirmed:
                self._release()

    def note_gone(self, number: int, change_text: str) -> None:
        self._stepping.pop(number, None)
        self._resuming.pop(number, None)
        if number in self._roster:
            self._changes = [*self._changes, change_text][-_CHANGES_MAX:]
        self.advance()

    def missing(self, number: int) -> tuple[int, ...]:
        """The workers that this worker's `Step` or `Resume` is waiting for."""
        come = self._stepping if number in self._stepping else self._resuming
        return tuple(sorted(self._members.active - come.keys())) if number in come else ()

    def advance(self) -> None:
        members, listed = self._members, self._listed()
        if not members.active or self._unconfirmed:
            return
        if all(number in self._resuming for number in listed):
            self._admit(listed)
        elif members.active <= self._stepping.keys():
            self._close(listed + sorted(self._stepping.keys() - members.active))

    def _close(self, roster: list[int]) -> None:
        members = self._members
        # A worker that is being preempted must get past the boundary in order to save.
        stopping = any((report := members.workers[number].report) and report.stopping for number in roster)
        if len(roster) < members.workers_min and not stopping:
            lacking = members.workers_min - len(roster)
            shortage = (
                f"{lacking} more to join: {len(roster)} are left of at least {members.workers_min} workers"
            )
            if shortage != self.shortage:
                self.shortage = shortage
                for number in roster:
                    self._send(members.workers[number].peer, Pending(shortage))
            return
        newcomers = [members.workers[number] for number in roster if number not in members.active]
        change_text = "; ".join(
            [*self._changes, *(f"{one.hello.label} joins" for one in newcomers[:_CHANGES_MAX])]
        )
        self.generation += roster != self._roster
        self._roster, self._changes, self.shortage = roster, [], ""
        self._announced = False
        ids = tuple(map(self._stepping.pop, roster))
        self.announce(
            Roster(0, 0, 0, self.generation, tuple(roster), bool(newcomers), change_text, ids), roster
        )

    def restore(self, last: Roster | None, first_workers: int) -> None:
        """Go on from the newest roster that any worker has had."""
        self.generation = last.generation if last else 0
        self._roster = list(last.members if last else range(first_workers))
        for rank, number in enumerate(self._roster):
            self._members.workers[number].rank = rank
        self._changes = [
            f"{self._members.workers[one]} is gone" for one in self._roster if one not in self._listed()
        ]

    def announce(self, roster: Roster, to: Collection[int]) -> None:
        on_host, wanted = Counter[str](), set(to)
        for rank, (number, id) in enumerate(zip(roster.members, roster.ids, strict=True)):
            worker = self._members.workers[number]
            worker.rank, host = rank, worker.hello.host
            if number in wanted:
                self._send(worker.peer, roster._replace(id=id, rank=rank, local_rank=on_host[host]))
            on_host[host] += 1

    def _listed(self) -> list[int]:
        return [number for number in self._roster if self._members.workers[number].present]

    def _admit(self, listed: list[int]) -> None:
        members = self._members
        self._newcomers = tuple(number for number in listed if number not in members.active)
        self._keys = self._resuming[min(members.active)].keys
        self._collectives.align_newcomers(self._newcomers)
        members.active.update(self._newcomers)
        shards = [shard for shard in members.servers if shard.number is not None]
        self._unconfirmed = {shard.peer for shard in shards}
        for server in shards:
            near = tuple(
                one for one in self._newcomers if members.workers[one].hello.host == server.hello.host
            )
            self._send(server.peer, Admit(self._newcomers, near, members.ring_bytes(server)))

    def _release(self) -> None:
        resuming, self._resuming = self._resuming, {}
        asked = tuple(resuming), tuple(request.id for request in resuming.values())
        for number, request in resuming.items():
            keys = self._keys if number in self._newcomers else ()
            self._send(self._members.workers[number].peer, Resumed(request.id, self._newcomers, keys, *asked))
        self._keys, self._announced = (), False  # The newcomers have not been told.
