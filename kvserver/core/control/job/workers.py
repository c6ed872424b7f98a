"""The workers of a job: admitting them, giving them ranks, and choosing which of them sum their pushes."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kvserver.core.control.log import RecordLog
from kvserver.core.control.members import AnyMember, Peer, PresentMembers, WorkerMember
from kvserver.core.control.store.servers import Servers
from kvserver.core.names import ranks_text
from kvserver.errors import KVStoreError, Mismatch
from kvserver.features import Feature, conflict, job_features, require_compatible
from kvserver.limits import JOINS_MAX, NEIGHBOURS_MAX, START_WAIT_S
from kvserver.wire.control import JoinWorker, Neighbour
from kvserver.wire.records import WorkerRecord

_SHARED_SETTINGS = {
    "deterministic": "deterministic",
    "asynchronous": "dist_async",
    "max_staleness": "max_staleness",
}


class Elasticity(NamedTuple):
    workers_min: int
    start_wait_s: float = START_WAIT_S
    """How long to wait for more workers once `workers_min` have joined."""
    anchored: bool = False
    """The job needs its anchor, the worker that asks for rank 0: it waits for it, and fails if it is lost."""


class Workers(list[WorkerMember]):
    """In order of arrival until they are numbered. From then on by number, with those that have gone."""

    def __init__(
        self, wanted: int, elasticity: Elasticity | None, members: PresentMembers, log: RecordLog
    ) -> None:
        super().__init__()
        self.elasticity = elasticity
        self.wanted = wanted
        self.wanted_min = elasticity.workers_min if elasticity else wanted
        self.is_anchored = elasticity is not None and elasticity.anchored
        self.active: set[int] = set()
        """The numbers of the workers that rounds and collective calls need."""
        self.on_host = Counter[str]()
        """How many numbered workers are present on each host."""
        self._are_numbered = False
        self._members = members
        self._log = log
        log.on(WorkerRecord, self._apply)

    @property
    def present(self) -> list[WorkerMember]:
        return [worker for worker in self if worker.present]

    @property
    def are_enough(self) -> bool:
        has_anchor = not self.is_anchored or any(worker.hello.rank == 0 for worker in self)
        return len(self) >= self.wanted_min and has_anchor

    @property
    def absent_text(self) -> str:
        if len(self) < self.wanted_min < self.wanted:
            return f"{self.wanted_min - len(self)} of at least {self.wanted_min} workers"
        ranks, absent = set(range(self.wanted)) - {worker.number for worker in self}, self.wanted - len(self)
        which = f" ({ranks_text(ranks)})" if len(ranks) == absent > 0 else ""
        return f"{absent} of {self.wanted} workers{which}" if absent else ""

    def is_taken(self, hello: JoinWorker) -> bool:
        """Whether a worker that is present holds the place that this one asks for."""
        others, asks = self.present, not self.elasticity and hello.rank is not None
        return len(others) >= self.wanted or (asks and any(one.number == hello.rank for one in others))

    def admit(self, peer: Peer, hello: JoinWorker) -> None:
        others = self.present
        (self._check_elastic if self.elasticity else self._check_fixed)(hello, others)
        for other in others[:1]:
            for setting, text in _SHARED_SETTINGS.items():
                if (mine := getattr(hello, setting)) != (theirs := getattr(other.hello, setting)):
                    raise Mismatch(f"this worker has {text}={mine}, but {other} has {text}={theirs}")
        if self._are_numbered:
            self._log.append(WorkerRecord(len(self), peer, hello))
        else:
            self.append(worker := self._members.add(peer, hello))
            worker.number = worker.rank = None if self.elasticity else hello.rank

    def assign_ranks(self) -> None:
        """In an elastic job, the ranks that the first workers have asked for only set their order."""
        free = iter(sorted(set(range(self.wanted)) - {worker.number for worker in self}))
        ordered = sorted(self, key=lambda one: (one.hello.rank is None, one.hello.rank))
        by_rank = {next(free) if worker.number is None else worker.number: worker for worker in ordered}
        self.clear()
        for rank, worker in sorted(by_rank.items()):
            self._log.append(WorkerRecord(rank, worker.peer, worker.hello))
            worker.rank = rank
        self.active.update(by_rank)

    def neighbours(self, numbers: Sequence[int], servers: Servers) -> dict[int, tuple[Neighbour, ...]]:
        """For each of these workers that sums its pushes with others of them: those, and itself."""
        hellos, first = {number: self[number].hello for number in numbers}, self[0].hello
        features = job_features(
            elastic=bool(self.elasticity), asynchronous=first.asynchronous, deterministic=first.deterministic
        )
        is_off = conflict(Feature.HOST_SUMS, Feature.UPDATER if servers.have_updater else None, *features)
        if is_off or not all(hello.sums_on_host for hello in hellos.values()):
            return {}
        server_hosts, by_host = {shard.hello.host for shard in servers.shards}, defaultdict(list)
        for number, hello in hellos.items():
            if hello.mailbox and server_hosts != {hello.host}:
                by_host[hello.host].append(Neighbour(number, hello.mailbox, hello.secret))
        groups = (
            tuple(here[start : start + NEIGHBOURS_MAX])
            for here in by_host.values()
            for start in range(0, len(here) - 1, NEIGHBOURS_MAX)
        )
        return {one.number: group for group in groups for one in group}

    def dismiss(self, member: AnyMember) -> None:
        if member.is_worker and self._are_numbered:
            self._log.append(WorkerRecord(member.number or 0, member.peer, member.hello, present=False))
            return
        self._members.remove(member)
        if member.is_worker:
            self.remove(member)

    def remove_records(self) -> None:
        for number, worker in enumerate(self):
            self._log.remove(WorkerRecord(number, worker.peer, worker.hello))

    def _check_elastic(self, hello: JoinWorker, others: list[WorkerMember]) -> None:
        require_compatible(Feature.ELASTIC, Feature.ASYNC if hello.asynchronous else None)
        # Until the anchor has come, one place is reserved for it.
        ranks = [hello.rank, *(other.hello.rank for other in others)]
        if len(others) + (self.is_anchored and not self.active and 0 not in ranks) >= self.wanted:
            raise KVStoreError(f"the job is full: it takes at most {self.wanted} workers")
        if len(self) >= JOINS_MAX:
            raise KVStoreError(
                f"the job has reached its limit of {JOINS_MAX:,} joins. Restart it from a checkpoint."
            )

    def _check_fixed(self, hello: JoinWorker, others: list[WorkerMember]) -> None:
        wanted = self.wanted
        if hello.expected_workers not in (None, wanted):
            raise Mismatch(
                f"the launcher started {hello.expected_workers} workers, but the servers expect {wanted}"
            )
        if hello.rank is not None and not 0 <= hello.rank < wanted:
            raise Mismatch(f"rank {hello.rank} is out of range: the job has ranks 0 to {wanted - 1}")
        if len(self) == wanted:
            raise KVStoreError(f"the job is full: all of its {wanted} workers have already joined")
        for other in others:
            if hello.rank is not None and other.number == hello.rank:
                raise Mismatch(f"rank {hello.rank} is already taken by {other.hello.label}")

    def _apply(self, record: WorkerRecord) -> None:
        number, peer, hello, present = record
        self._are_numbered = True
        if number == len(self):
            self.append(worker := self._members.get(peer) or self._members.add(peer, hello))
            worker.number = number
            self.on_host[hello.host] += 1
            if not self.elasticity:
                worker.rank = number
                self.active.add(number)
        if not present:
            self._members.remove(self[number])
            self.on_host[hello.host] -= 1
            if self.elasticity:
                self.active.discard(number)
