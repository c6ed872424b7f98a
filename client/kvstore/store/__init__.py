"""`KVStore` and `create`, and all else that the layers above may use."""

from kvstore.engine.handle import Handle
from kvstore.keys.rules import read_optimizer
from kvstore.state.trees import TableName
from kvstore.store.api import KVStore
from kvstore.store.factory import create, default_store, join_another
from kvstore.store.internal import (
    broadcast_state,
    collect_states,
    distant_servers,
    load_last,
    numbered,
    on_one_host,
    same_job,
    steps_of,
)

__all__ = [
    "Handle",
    "KVStore",
    "TableName",
    "broadcast_state",
    "collect_states",
    "create",
    "default_store",
    "distant_servers",
    "join_another",
    "load_last",
    "numbered",
    "on_one_host",
    "read_optimizer",
    "same_job",
    "steps_of",
]
