"""Decides whether the members that return to a new coordinator have the job's newest state.

One that was dropped while it was cut off does not know that, so the new coordinator needs a proof that the
job has not gone on without them. There are three:

1. All workers are back. A job goes on without a server only once its workers know that.
2. The last coordinator ran on this machine, and its `Fence` says which servers the job still had.
3. Some segment was only on servers that are back. Without them the job would have ended.
"""

from kvserver.core.control.recovery import Recovery
from kvserver.wire.books import JobRecord, ShardRecord, Term, WorkerRecord
from kvserver.wire.replicas import ReplicaSet


def why_not_take_over(recovery: Recovery) -> str:
    """Empty if the job may go on."""
    fence, back = recovery.fence, recovery.returned.keys() - recovery.lost.keys()
    servers = [one for one in recovery.records(ShardRecord) if not one.hello.relays]
    for term in recovery.records(Term):
        if fence and fence.term.job > term.job:
            return "a newer job has run at this address since"
        if fence and fence.term.job == term.job and fence.has_failed:
            return "it has failed, or was stopped. Restart from a checkpoint."
    if not any(one.peer in back and recovery.is_usable(one) for one in servers):
        if any(one.peer in back and not one.hello.coordinates for one in servers):
            return "it went on without the servers that have come back, so their values are out of date"
        return "all copies of its keys are lost with its servers. Restart from a checkpoint."
    if not any(one.present and one.peer in back for one in recovery.records(WorkerRecord)):
        return "none of its workers is left"
    if _all_workers_are_back(recovery) or _needs_those_that_are_back(recovery, servers):
        return ""
    return (
        "it may have gone on without the servers that have come back, so their values may be out of date. "
        "Restart from a checkpoint. To outlive such a loss, run servers on three hosts, or start server 0 "
        "again on its own machine."
    )


def _all_workers_are_back(recovery: Recovery) -> bool:
    """A fixed job needs no proof, since it ends with a worker that is not."""
    (job,) = recovery.records(JobRecord)
    workers = [one for one in recovery.records(WorkerRecord) if one.present]
    return not job.workers_min or all(recovery.is_back(one.peer) for one in workers)


def _needs_those_that_are_back(recovery: Recovery, servers: list[ShardRecord]) -> bool:
    missing = [one for one in servers if not recovery.is_back(one.peer)]
    if recovery.has_own_fence:
        # The others could still have gone on under a coordinator on another machine.
        missing = [one for one in missing if not one.hello.coordinates]
        if not missing:
            return True
    elif {one.hello.host for one in missing} - {one.hello.host for one in servers if one.hello.coordinates}:
        return (
            False  # It may have gone on from older books, which lacked the segment that would be the proof.
        )
    numbers = {one.number for one in missing}
    return any(numbers.isdisjoint(home.holders) for home in recovery.records(ReplicaSet))
