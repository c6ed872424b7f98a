"""What a worker's `KVStore` and a `Client` have in common: reading, listing and publishing."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, TypeVar

import numpy as np

from kvserver.core.names import absent_text, check_sendable
from kvserver.errors import UnknownKey
from kvserver.wire.keys import Name, Scope
from kvstore.checks import checked_count, checked_seconds
from kvstore.ops import inventory
from kvstore.ops.inventory import KeyInfo
from kvstore.ops.pushpull.arguments import checked_name, key_arguments
from kvstore.ops.pushpull.calls import Calls
from kvstore.ops.tables.calls import RowFetch, TableKey, start_fetches
from kvstore.ops.tensors.conversion import to_tensor
from kvstore.state.published import packing
from kvstore.state.published.versions import PublishedCopy
from kvstore.store.session import Session

Keys = int | str | Sequence[int | str]
Priorities = float | Sequence[float]
Store = TypeVar("Store", bound="BaseStore")


class BaseStore:
    def __init__(self, session: Session, scope: Scope, *, closes_session: bool) -> None:
        self._session = session
        self._engine = session.engine
        self._scope = scope
        self._keys = session.scopes[scope]
        self._calls = Calls(self._keys)
        self._closes_session = closes_session
        if closes_session:
            session.add_store()

    @property
    def address(self) -> str | None:
        """What to pass to `kvstore.connect`. None if the store lives in this process alone."""
        return None if self._engine.address is None else str(self._engine.address)

    def pull(
        self,
        key: Keys,
        out: Any = None,
        priority: Priorities = 0,
        ignore_sparse: bool = True,
        *,
        async_op: bool = False,
    ) -> Any:
        """Fill `out`, or a new tensor, with the key's value after this worker's latest push, and return it.

        A client gets the value after the key's last closed round.

        As in MXNet, a sparse `out` is left as it is, or with `ignore_sparse=False` gets all rows.
        """
        rows = key_arguments(key, None, out, priority)
        return self._read(functools.partial(self._calls.pull, rows, out, bool(ignore_sparse)), async_op)

    def row_sparse_pull(
        self,
        key: Keys,
        out: Any = None,
        priority: Priorities = 0,
        row_ids: Any = None,
        *,
        async_op: bool = False,
    ) -> Any:
        """Pull rows of a sparse key, ignoring repeated ids. For a list of keys, `row_ids` is a list too.

        A dense `out` has its other rows zeroed. Without `out`, the result is a sparse COO tensor or, from a
        hashed table, `Rows`.
        """
        rows = key_arguments(key, None, out, priority)
        return self._read(functools.partial(self._calls.pull_rows, rows, out, row_ids), async_op)

    def read_rows(self, key: int | str, ids: Any) -> Any:
        """Look up ids, of any shape, in a sparse key. Returns a CPU tensor with a row in place of each."""
        with self._fresh_keys():
            wanted = (table := self._table(key)).checked(ids)
            distinct, places = np.unique(wanted.ravel(), return_inverse=True)
            start_fetches([fetch := RowFetch(table, distinct)])
        return to_tensor(fetch.rows().take(places.reshape(wanted.shape), axis=0))

    def num_rows(self, key: int | str) -> int:
        """How many rows a sparse key has, as of the value that `pull` would give."""
        with self._fresh_keys():
            return self._table(key).count_rows()

    def keys(self) -> list[int | str]:
        """This scope's keys, and then the names of its published models, without those of nested scopes."""
        return [info.key for info in inventory.infos(self._engine, self._scope)]

    def info(self, key: int | str) -> KeyInfo:
        """Describe a key or a published model, without moving its values."""
        name = checked_name(key)
        for info in inventory.infos(self._engine, self._scope, name):
            return info
        raise UnknownKey(absent_text(self._scope, name))

    def __contains__(self, key: int | str) -> bool:
        return bool(inventory.infos(self._engine, self._scope, checked_name(key)))

    def publish(self, name: int | str, state_dict: Any, async_op: bool = False) -> Any:
        """Store a state dict, or a module's, as the next version of `name`, and return that version's number.

        One process calls it. Only what has changed since the version that it last published or fetched is
        sent. With `async_op` it returns a `Handle` as soon as the tensors may change again.
        """
        return self._published(name).publish(state_dict, bool(async_op))

    def fetch(
        self, name: int | str, into: Any = None, newer_than: int | None = None, timeout: float | None = None
    ) -> tuple[int, Any]:
        """Return the number and the state dict of the newest version of `name`. It never mixes two versions.

        Args:
            into: a module or a dict, whose tensors are filled in place.
            newer_than: wait for a version with a higher number. With 0, for the first.
            timeout: how many seconds to wait for that, by default the store's. Then it raises `Timeout`, and
                the store stays usable.
        """
        packing.check_into(into)
        after = None if newer_than is None else checked_count("newer_than", newer_than)
        timeout_s = None if timeout is None else checked_seconds("timeout", timeout)
        copy = self._published(name)
        try:
            with copy.fetched(after, timeout_s) as (version, data):
                return version, packing.unpack(data, into, copy.text)
        except UnknownKey:
            self._forget_published([checked_name(name)])
            raise

    def close(self) -> None:
        """Finish what is being published, and disconnect. Closing a scope does nothing."""
        closes_session, self._closes_session = self._closes_session, False
        if closes_session:
            self._session.remove_store()

    def __enter__(self: Store) -> Store:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        elif self._closes_session:
            self._engine.abort(error)
            self.close()

    def _table(self, key: int | str) -> TableKey:
        return TableKey(self._keys, checked_name(key))

    def _read(self, start: Callable[[bool], Any], async_op: bool) -> Any:
        return start(async_op)

    def _fresh_keys(self) -> contextlib.AbstractContextManager[None]:
        """Within it, this process's records of the scope's keys are up to date."""
        return contextlib.nullcontext()

    def _published(self, name: int | str) -> PublishedCopy:
        self._engine.check()
        check_sendable(name := checked_name(name))
        copy = PublishedCopy(self._engine, self._scope, name)
        return self._session.published.setdefault((self._scope, name), copy)

    def _forget_published(self, names: list[Name]) -> None:
        for name in names:
            self._session.published.pop((self._scope, name), None)
