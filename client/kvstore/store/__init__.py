"""`KVStore` and `create`. Front ends use only the names here and in `lowlevel`, and no private member."""

from kvstore.connection.rendezvous.host_survey import survey_launched_hosts
from kvstore.ops.cuda.queued import HostCopy, upload
from kvstore.ops.inventory import KeyInfo
from kvstore.ops.pushpull.handle import Handle
from kvstore.ops.pushpull.scope_settings import read_optimizer
from kvstore.ops.tables.calls import RowFetch, push_means, start_fetches
from kvstore.ops.tensors.conversion import to_array, to_tensor
from kvstore.ops.tensors.rows import Rows
from kvstore.ops.tensors.sparse_rows import PushedRows
from kvstore.state.export import export_table
from kvstore.state.loading import load_unwrapped, match_layouts
from kvstore.state.registry import Stateful
from kvstore.state.serialization import LazyTensor, TableName, raw_bytes
from kvstore.state.unwrapping import unwrap
from kvstore.store.api import KVStore
from kvstore.store.client import Client, connect, serve_snapshots
from kvstore.store.factory import create, default_store, has_launcher, join_another
