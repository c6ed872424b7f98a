"""Rebuilds a store and its job from the newest log, and answers the requests that were open.

Whoever listens at the coordinator's address is the coordinator, so there is no election. What changes at
every step, such as the answer to a barrier, is not in the log: the workers remember it.
"""

import logging
from collections.abc import Callable

from kvserver.core.control.job.job import JobState
from kvserver.core.control.job.workers import Elasticity
from kvserver.core.control.members import AnyMember, Peer
from kvserver.core.control.recovery.rejoining import Rejoining
from kvserver.core.control.recovery.succession import Succession
from kvserver.core.control.store.store import Store
from kvserver.errors import WorkerLost
from kvserver.wire import control
from kvserver.wire.control import Control, Gathered, Resumed, Roster, SyncBarrierDone
from kvserver.wire.keys import Delete
from kvserver.wire.records import JobRecord
from kvserver.wire.replicas import LogEntries, ShardsGone

logger = logging.getLogger("kvserver")

_Answer = Gathered | SyncBarrierDone | Resumed | Roster
_Request = control.Gather | control.SyncBarrier | control.Resume | control.Step
# A coordinator's log serials start from the Unix time, and at least this far beyond the last one's. So
# its log is newer than any that the last one had sent only to a server which was then cut off.
_SERIALS_SKIPPED = 2**30


def apply_log(store: Store, succession: Succession, rejoining: Rejoining) -> JobState | None:
    """Fill an empty store, and return its job."""
    (record,) = rejoining.records(JobRecord)
    elasticity = Elasticity(record.workers_min) if record.workers_min else None
    job = JobState(store, record.workers_max, elasticity) if record.first_workers else None
    store.log.serial = max(store.log.serial, rejoining.log_serial + _SERIALS_SKIPPED)
    began_ns, succession.has_taken_over = succession.lineage.machine_ns, True
    for one in rejoining.log:
        store.log.append(one)
    if not rejoining.has_own_fence:
        store.log.append(succession.lineage._replace(machine_ns=began_ns))
    succession.update_fence(has_told_of_gone=False, has_ended=False)
    store.requests.models.drop_drafts()
    for member in store.members.values():
        returned = rejoining.returned.get(member.peer)
        member.job = returned.hello.job if returned and member.is_shard else record.number
    if job:
        job.resume()
    logger.warning("has taken over the running %s", "job" if job else "store")
    for peer, returned in rejoining.returned.items():
        if peer not in store.members:
            succession.dismiss(peer, returned.messages, "was dropped from the job, which goes on without it")
    return job


def catch_up(
    store: Store, job: JobState | None, rejoining: Rejoining, receive: Callable[[Peer, Control], None]
) -> None:
    """Go on without the members that have not come back, and handle what the others have sent."""
    usable = {one.peer for one in rejoining.shards if rejoining.is_usable(one)} - rejoining.lost.keys()
    store.go_on_without(
        [own for own in store.servers.by_server if any(one.peer not in usable for one in own)]
    )
    sent = [
        (member, message)
        for member in store.members.values()
        if member.peer in rejoining.returned
        for message in rejoining.returned[member.peer].messages
    ]
    answers = [message for _, message in sent if isinstance(message, _Answer)]
    if job and job.workers.elasticity:
        _restore_steps(job, rejoining, answers, store.job_record.first_workers)
    known = {
        request: answer
        for answer in answers
        for request in zip(
            answer.members if isinstance(answer, Roster) else answer.senders, answer.ids, strict=True
        )
    }
    unanswered = []
    for member, message in sent:
        if job and isinstance(message, _Request) and (answer := known.get((member.number or 0, message.id))):
            _answer_again(store, job, member, answer._replace(id=message.id))
        elif not isinstance(message, _Answer | LogEntries | ShardsGone):
            unanswered.append((member, message))
    for member, message in sorted(unanswered, key=lambda item: not isinstance(item[1], control.AnnounceSync)):
        receive(
            member.peer, store.requests.without_deleted(message) if isinstance(message, Delete) else message
        )
    for peer, how in rejoining.lost.items():
        if job and peer in store.members:
            job.expel(store.members[peer], how)


def _restore_steps(job: JobState, rejoining: Rejoining, answers: list[_Answer], first_workers: int) -> None:
    rosters = (one for one in answers if isinstance(one, Roster))
    last = max(rosters, key=lambda one: one.generation, default=None)
    listed = set(last.members if last else range(first_workers))
    for number, worker in enumerate(job.workers):
        returned = rejoining.returned.get(worker.peer)
        if worker.present and (returned.hello.entered if returned else number in listed):
            job.workers.active.add(number)
    job.requests.begin_steps().restore(last, first_workers)
    if job.workers.present and not job.workers.active:
        job.fail(WorkerLost("all workers that had the job's state were lost with its coordinator"))


def _answer_again(store: Store, job: JobState, worker: AnyMember, answer: _Answer) -> None:
    """Give a worker the answer that others have had."""
    if isinstance(answer, Roster) and job.requests.boundaries:
        job.requests.boundaries.announce(answer, [worker.number or 0])
    elif isinstance(answer, Resumed) and worker.number in answer.newcomers:
        job.expel(worker, "was entering the job when its coordinator was lost")
    else:
        store.outbox.send(worker.peer, answer)
