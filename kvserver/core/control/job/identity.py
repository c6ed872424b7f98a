"""Tells the workers of one job from those of another, by the ids that their launchers have given them."""

from collections import defaultdict
from collections.abc import Iterable

from kvserver.core.control.job.workers import Elasticity, Workers
from kvserver.errors import Mismatch
from kvserver.wire.control import JoinServer, JoinWorker, Role

JobId = tuple[str, ...]


class JobIdentity:
    def __init__(self, workers: int | None, elasticity: Elasticity | None, persistent: bool) -> None:
        self._workers_min = elasticity.workers_min if elasticity else workers
        self._is_elastic = elasticity is not None
        self._persistent = persistent

    def check(self, hello: JoinWorker, workers: Workers) -> str:
        """If this worker is of another job than these: raise, or return what it has to wait for."""
        own, others = self._id_of(hello), (self._id_of(worker.hello) for worker in workers.present)
        if (theirs := max(others, key=len, default=None)) is None or self._may_be_one_job(own, theirs):
            return ""
        if self._persistent:
            return f"its turn: these servers have {_text(theirs)}, and this worker is of {_text(own)}"
        raise Mismatch(
            f"these servers are for {_text(theirs)}, but this worker is of {_text(own)}. Give each job "
            "servers of its own or, if the two are one job, give all its workers the same KV_JOB_ID."
        )

    def must_give_way(self, forming: Workers, waiting: Iterable[JoinWorker | JoinServer]) -> bool:
        """Whether a job still lacks workers, while all those of another one are waiting."""
        if not self._persistent or not forming or forming.are_enough:
            return False
        own = max((self._id_of(worker.hello) for worker in forming), key=len)
        places = defaultdict[JobId, set[int]](set)
        for number, hello in enumerate(waiting):
            if not isinstance(hello, JoinWorker) or hello.role is not Role.WORKER:
                continue
            if not self._may_be_one_job(other := self._id_of(hello), own):
                places[other].add(~number if hello.rank is None or self._is_elastic else hello.rank)
                if len(places[other]) == (self._workers_min or hello.expected_workers):
                    return True
        return False

    def _id_of(self, hello: JoinWorker) -> JobId:
        """An elastic job's newcomers come from launches of their own."""
        return hello.job_id if hello.chose_job_id or not self._is_elastic else ()

    def _may_be_one_job(self, one: JobId, other: JobId) -> bool:
        """Servers that have only one job take a worker without an id for one of that job."""
        if self._persistent and bool(one) != bool(other):
            return False
        return one[: len(other)] == other[: len(one)]


def _text(job_id: JobId) -> str:
    return f"the job with {' and '.join(job_id)}" if job_id else "a job without an id"
