"""The workers' side of kvserver: a key-value store for tensors, and training on top of it."""

import importlib
from typing import TYPE_CHECKING, Any

from kvserver import __version__
from kvserver.errors import (
    AuthError,
    Deadlock,
    JobEnded,
    KVStoreError,
    Mismatch,
    ServerLost,
    Timeout,
    UnknownKey,
    WorkerLost,
)
from kvstore import model
from kvstore.engine.handle import Handle
from kvstore.errors import CheckpointError, CheckpointNotFound
from kvstore.loop.sampler import ElasticSampler
from kvstore.loop.timer import StopTimer
from kvstore.store import KVStore, create

if TYPE_CHECKING:
    from kvstore import distributed, federated
    from kvstore.tables import Embedding, EmbeddingBag, TableOptimizer
    from kvstore.training import DistributedDataParallel, DistributedOptimizer, ddp_comm_hook

__all__ = [
    "AuthError",
    "CheckpointError",
    "CheckpointNotFound",
    "Deadlock",
    "DistributedDataParallel",
    "DistributedOptimizer",
    "ElasticSampler",
    "Embedding",
    "EmbeddingBag",
    "Handle",
    "JobEnded",
    "KVStore",
    "KVStoreError",
    "Mismatch",
    "ServerLost",
    "StopTimer",
    "TableOptimizer",
    "Timeout",
    "UnknownKey",
    "WorkerLost",
    "__version__",
    "create",
    "ddp_comm_hook",
    "distributed",
    "federated",
    "model",
]


def __getattr__(name: str) -> Any:
    """Load the names that need torch on first use, which spares NumPy workers two seconds and 200 MB."""
    if name in ("distributed", "federated"):
        return importlib.import_module(f"kvstore.{name}")
    if name in __all__:
        package = "tables" if name in ("Embedding", "EmbeddingBag", "TableOptimizer") else "training"
        return getattr(importlib.import_module(f"kvstore.{package}"), name)
    raise AttributeError(f"module 'kvstore' has no attribute {name!r}")
