"""`KVStore` and `create`. Higher layers import from here, never from `connection`, `ops` or `state`."""

from kvstore.ops.handle import Handle
from kvstore.ops.scope_settings import read_optimizer
from kvstore.state.registry import Stateful
from kvstore.state.serialization import LazyTensor, TableName, raw_bytes
from kvstore.state.unwrapping import bare, load_bare
from kvstore.store.api import KVStore
from kvstore.store.factory import create, default_store, has_launcher, join_another

__all__ = [
    "Handle",
    "KVStore",
    "LazyTensor",
    "Stateful",
    "TableName",
    "bare",
    "create",
    "default_store",
    "has_launcher",
    "join_another",
    "load_bare",
    "raw_bytes",
    "read_optimizer",
]
