"""`connect` and its `Client`, which uses a store without being one of its workers."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from kvserver.deadline import Deadline
from kvserver.environment import setting
from kvserver.errors import Mismatch
from kvserver.limits import HEARTBEAT_TIMEOUT_S, TIMEOUT_S
from kvserver.transport.address import DEFAULT_PORT, LOOPBACK, Address
from kvserver.transport.auth import chosen_token
from kvserver.wire.control import Role
from kvserver.wire.keys import Scope
from kvstore.checks import checked_label, checked_seconds
from kvstore.connection.remote_engine import RemoteEngine
from kvstore.ops import inventory
from kvstore.ops.pushpull.arguments import key_arguments
from kvstore.state.data_directory.writer import serve_directory
from kvstore.store.base import BaseStore, Keys
from kvstore.store.factory import join_message
from kvstore.store.session import Session


class Client(BaseStore):
    """A view of a store's keys from outside its job. `kvstore.connect` makes one. Any thread may call.

    It takes part in no round, and can neither stall nor end a job. Training's traffic goes first.
    """

    def __init__(self, session: Session, scope: Scope = (), *, closes_session: bool = False) -> None:
        super().__init__(session, scope, closes_session=closes_session)
        self._lock = session.singleton(scope, threading.Condition)

    def delete(self, key: Keys) -> None:
        """Delete keys or published models, and free their memory. A running job's keys are refused."""
        names = key_arguments(key, None, None, 0).names
        inventory.delete(self._engine, self._scope, names)
        self._forget_published(names)

    def scope(self, name: str) -> "Client":
        """Return a client for the keys of a scope, on the same connections."""
        return Client(self._session, (*self._scope, checked_label("scope", name)))

    def __repr__(self) -> str:
        scope = f", scope {'/'.join(self._scope)!r}" if self._scope else ""
        return f"<Client of {self.address}{scope}>"

    def _read(self, start: Callable[[bool], Any], async_op: bool) -> Any:
        """It waits outside the lock, so that other threads can read meanwhile."""
        with self._fresh_keys():
            handle = start(True)
        return handle if async_op else handle.wait()

    @contextlib.contextmanager
    def _fresh_keys(self) -> Iterator[None]:
        """A key may have been deleted and made anew, so its place is looked up each time."""
        with self._lock:
            self._keys.forget(list(self._keys.keys))
            yield


def connect(
    address: str | None = None,
    token: str | None = None,
    timeout: float = TIMEOUT_S,
    *,
    heartbeat_timeout: float = HEARTBEAT_TIMEOUT_S,
) -> Client:
    """Connect to a running job's store, or to a persistent one, without becoming a worker.

    Args:
        address: The coordinator's. Default: `KV_ADDRESS`, then 127.0.0.1:9091.
        token: The store's token, or its read-only one. Default: `KV_TOKEN`.
        timeout: The limit in seconds on the wait for the store to appear, and on every later wait.
        heartbeat_timeout: How many seconds either side may be silent before it counts as lost.
    """
    return Client(_session(Role.CLIENT, address, token, timeout, heartbeat_timeout), closes_session=True)


def serve_snapshots(address: str, directory: str) -> None:
    """Load and write a store's data directory. `kvserver serve --data-dir` runs it in a process."""
    with Client(
        _session(Role.SNAPSHOTS, address, None, TIMEOUT_S, HEARTBEAT_TIMEOUT_S), closes_session=True
    ) as kv:
        serve_directory(kv._session.scopes, directory)


def _session(role: Role, address: str | None, token: str | None, timeout: float, heartbeat: float) -> Session:
    if not isinstance(address, str | None):
        raise Mismatch(f"an address is a str such as 'host:9091', not a {type(address).__name__}")
    deadline = Deadline(checked_seconds("timeout", timeout))
    hello = join_message("dist_sync", heartbeat)._replace(role=role)
    found = Address.parse((setting("KV_ADDRESS") or LOOPBACK) if address is None else address, DEFAULT_PORT)
    return Session(RemoteEngine(hello, found, chosen_token(token), deadline))
