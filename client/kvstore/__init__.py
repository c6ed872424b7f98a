"""The worker's library for kvserver: a key-value store for tensors, and training wrappers built on it."""

import importlib
from typing import TYPE_CHECKING, Any

from kvserver import __version__
from kvserver.errors import (
    AuthError,
    CheckpointError,
    CheckpointNotFound,
    Deadlock,
    JobEnded,
    KVStoreError,
    Mismatch,
    ServerLost,
    Timeout,
    UnknownKey,
    WorkerLost,
)
from kvserver.transport.auth import read_only_token
from kvstore import model
from kvstore.ops.pushpull.handle import Handle
from kvstore.store import Client, KeyInfo, KVStore, Rows, connect, create
from kvstore.takeover.activation import patch
from kvstore.training.elastic_sampler import ElasticSampler
from kvstore.training.stop_timer import StopTimer

if TYPE_CHECKING:
    from kvstore import distributed, federated, integrations
    from kvstore.tables import Embedding, EmbeddingBag, EmbeddingBagCollection, TableOptimizer
    from kvstore.training.comm_hook import ddp_comm_hook
    from kvstore.training.grad_scaler import GradScaler
    from kvstore.training.optimizer import DistributedOptimizer
    from kvstore.training.parallel import DistributedDataParallel

__all__ = [
    "AuthError",
    "CheckpointError",
    "CheckpointNotFound",
    "Client",
    "Deadlock",
    "DistributedDataParallel",
    "DistributedOptimizer",
    "ElasticSampler",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "GradScaler",
    "Handle",
    "JobEnded",
    "KVStore",
    "KVStoreError",
    "KeyInfo",
    "Mismatch",
    "Rows",
    "ServerLost",
    "StopTimer",
    "TableOptimizer",
    "Timeout",
    "UnknownKey",
    "WorkerLost",
    "__version__",
    "connect",
    "create",
    "ddp_comm_hook",
    "distributed",
    "federated",
    "integrations",
    "model",
    "patch",
    "read_only_token",
]

_NEED_TORCH = {
    "DistributedDataParallel": "training.parallel",
    "DistributedOptimizer": "training.optimizer",
    "GradScaler": "training.grad_scaler",
    "ddp_comm_hook": "training.comm_hook",
    "Embedding": "tables",
    "EmbeddingBag": "tables",
    "EmbeddingBagCollection": "tables",
    "TableOptimizer": "tables",
}


def __getattr__(name: str) -> Any:
    """Import the names that need torch on first use. That saves NumPy workers two seconds and 200 MB."""
    if name in ("distributed", "federated", "integrations"):
        return importlib.import_module(f"kvstore.{name}")
    if name in _NEED_TORCH:
        return getattr(importlib.import_module(f"kvstore.{_NEED_TORCH[name]}"), name)
    raise AttributeError(f"module 'kvstore' has no attribute {name!r}")
