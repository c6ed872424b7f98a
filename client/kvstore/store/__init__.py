"""`KVStore` and `create`. Higher layers import from here, never from `connection`, `ops` or `state`."""

from kvstore.ops.handle import Handle
from kvstore.ops.inventory import KeyInfo
from kvstore.ops.rows import Rows
from kvstore.ops.scope_settings import read_optimizer
from kvstore.ops.sparse_rows import PushedRows
from kvstore.ops.table_calls import RowFetch, push_means, start_fetches
from kvstore.ops.tensors import to_array, to_tensor
from kvstore.ops.turns import Turns
from kvstore.state.loading import load_unwrapped, match_layouts
from kvstore.state.registry import Stateful
from kvstore.state.serialization import LazyTensor, TableName, raw_bytes
from kvstore.state.unwrapping import unwrap
from kvstore.store.api import KVStore
from kvstore.store.client import Client, connect, serve_snapshots
from kvstore.store.factory import create, default_store, has_launcher, join_another

__all__ = [
    "Client",
    "Handle",
    "KVStore",
    "KeyInfo",
    "LazyTensor",
    "PushedRows",
    "RowFetch",
    "Rows",
    "Stateful",
    "TableName",
    "Turns",
    "connect",
    "create",
    "default_store",
    "has_launcher",
    "join_another",
    "load_unwrapped",
    "match_layouts",
    "push_means",
    "raw_bytes",
    "read_optimizer",
    "serve_snapshots",
    "start_fetches",
    "to_array",
    "to_tensor",
    "unwrap",
]
