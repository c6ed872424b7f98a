"""Decides which features can be used together. Any two that `CONFLICTS` does not list can.

docs/guarantees.md has the same table for users, and a test compares the two.
"""

import enum
import functools
from typing import NamedTuple

from kvserver.errors import Mismatch


class Feature(enum.Enum):
    """Each value is the feature's name in error messages and in the docs."""

    REPLICAS = "replicas"
    PERSISTENT = "a persistent store"
    SERVER_CHANGES = "servers that join or leave"
    UPDATER = "an updater"
    HOST_SUMS = "a host's sum"
    ELASTIC = "an elastic job"
    FIXED_SIZE = "a job of fixed size"
    ASYNC = "dist_async"
    DETERMINISTIC = "deterministic=True"
    DROP_AFTER = "drop_after"
    PER_RANK_STATE = "per_rank=True"
    SOME_RANKS = "a scope of some ranks"
    TABLES = "tables"
    TWO_BIT = "2bit compression"
    LEARNERS = "distributed learners"
    DDP = "a model in DistributedDataParallel"
    QUORUM = "a quorum"
    SAMPLER = "ElasticSampler"
    JOIN = "model.join()"
    EARLY_TERMINATION = "throw_on_early_termination"
    WORKER_OPTIMIZER = "an optimizer on the workers"
    SPARSE_GRADIENTS = "sparse gradients"
    COMM_HOOK = "ddp_comm_hook"
    GRAD_SCALER = "GradScaler"
    SHARDED = "a sharded model"
    FSDP1 = "FullyShardedDataParallel"
    HSDP = "an HSDP mesh"
    PARTLY_SHARDED = "trained parameters outside fully_shard"
    SERVER_OPTIMIZER = "update_on_kvstore=True"
    TENSOR_PARALLEL = "tensor parallelism"
    FRAMEWORK_LOADER = "a framework's own split of the data"
    CNTK_LEARNERS = "CNTK's learners"


class Incompatibility(NamedTuple):
    feature: Feature
    others: tuple[Feature, ...]
    reason: str
    """Why `feature` works with none of `others`, and what to do instead."""


CONFLICTS = (
    Incompatibility(
        Feature.UPDATER,
        (Feature.REPLICAS, Feature.SERVER_CHANGES),
        "It may have state that cannot be copied to another server.",
    ),
    Incompatibility(
        Feature.UPDATER, (Feature.TABLES,), "It takes only dense keys, so give tables a scope of their own."
    ),
    Incompatibility(
        Feature.HOST_SUMS,
        (Feature.UPDATER, Feature.ASYNC, Feature.DETERMINISTIC, Feature.QUORUM),
        "Such a job needs each worker's own push, so each sends its own.",
    ),
    Incompatibility(
        Feature.ASYNC,
        (Feature.ELASTIC, Feature.LEARNERS, Feature.EARLY_TERMINATION),
        "It has no synchronous steps. Use dist_sync.",
    ),
    Incompatibility(Feature.ASYNC, (Feature.DETERMINISTIC,), "It applies pushes in order of arrival."),
    Incompatibility(
        Feature.ASYNC,
        (Feature.WORKER_OPTIMIZER,),
        "It has no rounds in which to average gradients. Have the servers update every trained parameter, "
        "with DistributedOptimizer(optimizer, model, update_on_kvstore=True), or use dist_sync.",
    ),
    Incompatibility(
        Feature.ASYNC,
        (Feature.SPARSE_GRADIENTS,),
        "A worker would never see the rows that others update. Use kvstore.Embedding, or sparse=False.",
    ),
    Incompatibility(Feature.ELASTIC, (Feature.JOIN,), "A worker that runs out of data just leaves."),
    Incompatibility(Feature.ELASTIC, (Feature.PER_RANK_STATE, Feature.SOME_RANKS), "Its ranks change."),
    Incompatibility(
        Feature.FIXED_SIZE,
        (Feature.QUORUM, Feature.DROP_AFTER),
        "Going on without a worker needs an elastic job: start the servers with --workers MIN:MAX.",
    ),
    Incompatibility(
        Feature.QUORUM,
        (Feature.DETERMINISTIC, Feature.SAMPLER),
        "Under a quorum, timing decides how many steps each worker takes.",
    ),
    Incompatibility(
        Feature.LEARNERS,
        (Feature.DDP,),
        "Both would average the gradients. Train the plain model, and do not wrap it or pass it to "
        "Accelerate's prepare().",
    ),
    Incompatibility(
        Feature.LEARNERS,
        (Feature.JOIN,),
        "Under a framework or `kvstore run`, diloco needs the same number of steps on all workers.",
    ),
    Incompatibility(
        Feature.GRAD_SCALER,
        (Feature.TABLES,),
        "It sees only this worker's gradient, so the workers would disagree on overflows. Use bfloat16, "
        "which needs no scaler.",
    ),
    Incompatibility(
        Feature.GRAD_SCALER,
        (Feature.TWO_BIT,),
        "The fixed threshold does not follow its scale, so the gradients arrive far too small. Use "
        '{"type": "qbit", "bits": 2}, which sends as few bytes and finds its own scale.',
    ),
    Incompatibility(
        Feature.COMM_HOOK,
        (Feature.SPARSE_GRADIENTS,),
        "It sends only dense buckets. Use kvstore.DistributedDataParallel.",
    ),
    Incompatibility(
        Feature.SHARDED,
        (Feature.ELASTIC, Feature.ASYNC, Feature.JOIN, Feature.CNTK_LEARNERS),
        "The workers that share a replica must take every step together. Use dist_sync in a job of fixed "
        "size, with DistributedDataParallel or diloco, and give all workers the same number of batches.",
    ),
    Incompatibility(
        Feature.SHARDED,
        (Feature.SERVER_OPTIMIZER,),
        "Its optimizer state is already spread over the workers. Use the default mode.",
    ),
    Incompatibility(
        Feature.SHARDED,
        (Feature.HSDP,),
        "torch would average the replicas too. Pass fully_shard only the mesh's dimension that shards.",
    ),
    Incompatibility(
        Feature.SHARDED,
        (Feature.PARTLY_SHARDED,),
        "Nothing would average them within a machine. Call fully_shard on the whole model too.",
    ),
    Incompatibility(
        Feature.FSDP1, (Feature.DDP,), "Its parameters do not tell which shard they are. Use fully_shard."
    ),
    Incompatibility(
        Feature.TENSOR_PARALLEL,
        (Feature.FRAMEWORK_LOADER,),
        "The workers of one replica need the same batch. Use Accelerate's parallelism_config, or a loop of "
        "your own.",
    ),
)


def job_features(*, elastic: bool, asynchronous: bool, deterministic: bool) -> tuple[Feature, ...]:
    """The features that a job has from its start."""
    size = Feature.ELASTIC if elastic else Feature.FIXED_SIZE
    return (size,) + (Feature.ASYNC,) * asynchronous + (Feature.DETERMINISTIC,) * deterministic


@functools.cache
def conflict(*features: Feature | None) -> str | None:
    """Say why two of these cannot be used together, or return None. A None among them is skipped."""
    for feature, others, reason in CONFLICTS:
        for other in others:
            if feature in features and other in features:
                return f"{feature.value} cannot be used with {other.value}. {reason}"
    return None


def require_compatible(*features: Feature | None, error: type[Exception] = Mismatch, about: str = "") -> None:
    """Raise `error` with the reason, if two of these cannot be used together. `about` names a parameter."""
    if reason := conflict(*features):
        raise error(f"parameter {about!r}: {reason}" if about else reason)
