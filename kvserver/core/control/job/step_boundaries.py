"""The step boundaries of an elastic job: the only points at which ranks change and new workers enter.

Rounds stop waiting for a lost worker at once, but it keeps its rank until the next boundary. A new worker
enters in two stages, so that a script can finish its step between them:

1. When all active workers have sent `Step`, they and the newcomers that have sent one get the new `Roster`.
2. If the roster has newcomers, each worker on it sends `Resume` once its rounds have closed. The servers are
   told to count the newcomers from now on, and once they have confirmed that, everyone gets `Resumed`.

Since no round is open when the servers hear of a newcomer, a push need not say which workers it expects.
"""

from collections import Counter
from collections.abc import Collection

from kvserver.core.control.job.collectives import PendingCollectives
from kvserver.core.control.job.workers import Workers
from kvserver.core.control.store.store import Store
from kvserver.errors import ProtocolError
from kvserver.wire.control import Admit, BoundaryWanted, Pending, Resume, Resumed, Roster

_CHANGES_MAX = 8


class StepBoundaries:
    def __init__(self, workers: Workers, collectives: PendingCollectives, store: Store) -> None:
        self.generation = 0
        self.shortage = ""
        """What the job waits for, while it has too few workers to go on."""
        self._workers = workers
        self._collectives = collectives
        self._to_shards = store.to_shards
        self._send, self._servers = store.outbox.send, store.servers
        self._roster = sorted(workers.active)
        self._stepping: dict[int, int] = {}
        self._resuming: dict[int, Resume] = {}
        self._changes: list[str] = []
        self._announced = False

    def announce_if_wanted(self) -> None:
        """Tell the workers, once, if the next boundary would change the members."""
        workers = self._workers
        if not self._announced and (self._changes or self._stepping.keys() - workers.active):
            self._announced = True
            for number in workers.active:
                self._send(workers[number].peer, BoundaryWanted())

    @property
    def has_waiters(self) -> bool:
        return not self._workers.active.isdisjoint([*self._stepping, *self._resuming])

    def step(self, number: int, id: int) -> None:
        if number in self._roster and not self._workers.active.issuperset(self._listed()):
            raise ProtocolError(f"{self._workers[number]} stepped before admitting the newcomers")
        self._stepping[number] = id
        self.advance()

    def resume(self, number: int, request: Resume) -> None:
        if number not in self._roster:
            raise ProtocolError(f"{self._workers[number]} resumes outside a step boundary")
        self._resuming[number] = request
        self.advance()

    def note_gone(self, number: int, change_text: str) -> None:
        self._stepping.pop(number, None)
        self._resuming.pop(number, None)
        if number in self._roster:
            self._changes = [*self._changes, change_text][-_CHANGES_MAX:]
        self.advance()

    def missing(self, number: int) -> tuple[int, ...]:
        """The workers that this worker's `Step` or `Resume` is waiting for."""
        come = self._stepping if number in self._stepping else self._resuming
        return tuple(sorted(self._workers.active - come.keys())) if number in come else ()

    def advance(self) -> None:
        workers, listed = self._workers, self._listed()
        if not workers.active:
            return
        if all(number in self._resuming for number in listed):
            self._admit(listed)
        elif workers.active <= self._stepping.keys():
            self._close(listed + sorted(self._stepping.keys() - workers.active))

    def _close(self, roster: list[int]) -> None:
        workers = self._workers
        # A worker that is being preempted must get past the boundary in order to save.
        stopping = any((report := workers[number].report) and report.stopping for number in roster)
        if len(roster) < workers.wanted_min and not stopping:
            lacking = workers.wanted_min - len(roster)
            shortage = (
                f"{lacking} more to join: {len(roster)} are left of at least {workers.wanted_min} workers"
            )
            if shortage != self.shortage:
                self.shortage = shortage
                for number in roster:
                    self._send(workers[number].peer, Pending(shortage))
            return
        newcomers = [workers[number] for number in roster if number not in workers.active]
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
            self._workers[number].rank = rank
        self._changes = [f"{self._workers[one]} is gone" for one in self._roster if one not in self._listed()]

    def announce(self, roster: Roster, to: Collection[int]) -> None:
        on_host, wanted = Counter[str](), set(to)
        neighbours = self._workers.neighbours(roster.members, self._servers)
        for rank, (number, id) in enumerate(zip(roster.members, roster.ids, strict=True)):
            worker = self._workers[number]
            worker.rank, host = rank, worker.hello.host
            if number in wanted:
                own = roster._replace(id=id, rank=rank, local_rank=on_host[host])
                self._send(worker.peer, own._replace(neighbours=neighbours.get(number, ())))
            on_host[host] += 1

    def _listed(self) -> list[int]:
        return [number for number in self._roster if self._workers[number].present]

    def _admit(self, listed: list[int]) -> None:
        workers, resuming, self._resuming = self._workers, self._resuming, {}
        newcomers = tuple(number for number in listed if number not in workers.active)
        keys = resuming[min(workers.active)].keys
        self._collectives.align_newcomers(newcomers)
        workers.active.update(newcomers)
        self._to_shards.append(Admit(newcomers))
        asked = tuple(resuming), tuple(request.id for request in resuming.values())
        for number, request in resuming.items():
            self._send(
                workers[number].peer, Resumed(request.id, newcomers, keys * (number in newcomers), *asked)
            )
        self._announced = False  # The newcomers have not been told.
