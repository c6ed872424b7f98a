"""Decides whether the members that connect to a restarted coordinator have the store's newest state.

One that was dropped while it was cut off does not know that, so the new coordinator needs a proof that the
store has not gone on without them. There are three:

1. All workers of a running job are back. It goes on without a server only once its workers know that.
2. The last coordinator ran on this machine, and its `Fence` says which servers the store still had.
3. Some segment was only on servers that are back. Without them the store would have ended.
"""

from kvserver.core.control.recovery.rejoining import Rejoining
from kvserver.wire.records import JobRecord, Lineage, StoreRecord
from kvserver.wire.replicas import ReplicaSet


def why_not_take_over(rejoining: Rejoining) -> str:
    """Empty if the store may go on."""
    fence, shards, back = rejoining.fence, rejoining.shards, rejoining.returned.keys() - rejoining.lost.keys()
    for lineage in rejoining.records(Lineage):
        if fence and fence.lineage.first_ns > lineage.first_ns:
            return "a newer job has run at this address since"
        if fence and fence.lineage.first_ns == lineage.first_ns and fence.has_ended:
            return "it has failed, or was stopped. Restart from a checkpoint."
    if not any(one.peer in back and rejoining.is_usable(one) for one in shards):
        if any(one.peer in back and not one.hello.coordinates for one in shards):
            return "it went on without the servers that have come back, so their values are out of date"
        return "all copies of its keys are lost with its servers. Restart from a checkpoint."
    (store,), (job,) = rejoining.records(StoreRecord), rejoining.records(JobRecord)
    workers = [one.peer for one in rejoining.workers]
    if not store.is_loaded:
        return "it had not finished loading its snapshot"
    if not store.is_persistent and back.isdisjoint(workers):
        return "none of its workers is left"
    # An ordinary job of fixed size needs no proof, since it ends with a worker that is not back.
    needs_proof = store.is_persistent or job.workers_min
    if not needs_proof or (workers and all(map(rejoining.is_back, workers))) or _needs_those_back(rejoining):
        return ""
    return (
        "it may have gone on without the servers that have come back, so their values may be out of date. "
        "Restart from a checkpoint. To outlive such a loss, run servers on three hosts, or start server 0 "
        "again on its own machine."
    )


def _needs_those_back(rejoining: Rejoining) -> bool:
    """Whether the servers that are missing could not have run the store by themselves."""
    missing = [one for one in rejoining.shards if not rejoining.is_back(one.peer)]
    first_hosts = {one.hello.host for one in rejoining.shards if one.hello.coordinates}
    if rejoining.has_own_fence:
        # The others could still have gone on under a coordinator on another machine.
        missing = [one for one in missing if not one.hello.coordinates]
        if not missing:
            return True
    elif {one.hello.host for one in missing} - first_hosts:
        # Another host's servers may have gone on from an older log, in which they held every segment.
        return False
    numbers = {one.number for one in missing}
    return any(numbers.isdisjoint(one.shards) for one in rejoining.records(ReplicaSet))
