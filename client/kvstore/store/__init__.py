"""`KVStore` and `create`, and all else that the layers above may use."""

from kvstore.engine.handle import Handle
from kvstore.keys.rules import read_optimizer
from kvstore.state.modules import bare, load_bare
from kvstore.state.trees import Later, TableName
from kvstore.store.api import KVStore
from kvstore.store.factory import create, default_store, join_another
from kvstore.store.internal import (
    broadcast_state,
    collect_states,
    declare,
    distant_servers,
    load_last,
    note_stopping,
    numbered,
    on_one_host,
    release,
    release_later,
    same_job,
    steps_of,
    store_optimizer_state,
)

__all__ = [
    "Handle",
    "KVStore",
    "Later",
    "TableName",
    "bare",
    "broadcast_state",
    "collect_states",
    "create",
    "declare",
    "default_store",
    "distant_servers",
    "join_another",
    "load_bare",
    "load_last",
    "note_stopping",
    "numbered",
    "on_one_host",
    "read_optimizer",
    "release",
    "release_later",
    "same_job",
    "steps_of",
    "store_optimizer_state",
]
