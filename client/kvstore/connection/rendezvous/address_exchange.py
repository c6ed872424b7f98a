"""Exchanges addresses at startup: rank 0 learns the workers', and they learn the coordinator's.

The launcher's store may hold stale entries from restarts and earlier jobs, and no counter is known to agree
on all hosts. So each side trusts only an entry whose key contains a nonce that it has just drawn (N or M):

rank 0                                  each other rank
call = N                        ->
                                <-      answer.N.RANK = `WorkerInfo`, with M
reply.M = `ServerInfo`          ->

A rank that has answered a stale N gets no reply, and answers again when N changes.
"""

import contextlib
import json
import secrets
from collections.abc import Iterator
from typing import Any, NamedTuple

from kvserver.core.names import ranks_text
from kvserver.deadline import Deadline
from kvserver.errors import KVStoreError, ProtocolError
from kvserver.limits import HEARTBEAT_TIMEOUT_S
from kvserver.wire.control import Fail
from kvstore.connection.rendezvous.launcher_store import LauncherStore


class WorkerInfo(NamedTuple):
    host: str
    """Equal for workers that can share a server on loopback."""
    address: str
    """The worker's address on its route to the launcher's store. Empty if unknown."""
    has_token: bool
    wants_encryption: bool
    public_key: str
    nonce: str = ""


class ServerInfo(NamedTuple):
    coordinator: str
    token: str
    """The job's token, encrypted for this worker. Empty if the workers already have one."""
    serves: bool
    """Whether this worker starts the server of its host."""


class AddressExchange:
    """Rank 0's side of the exchange."""

    def __init__(self, store: LauncherStore, workers: int, deadline: Deadline) -> None:
        self._store = store
        self._deadline = deadline
        self._call = secrets.token_hex(16)
        self._others = range(1, workers)
        self._answers: dict[int, WorkerInfo] = {}

    @contextlib.contextmanager
    def collected(self) -> Iterator[list[WorkerInfo]]:
        """Wait for the answers of ranks 1 and up. An error, here or in the `with` block, is sent to them."""
        try:
            self._store.set("call", _encode(self._call))
            self._deadline.poll(
                lambda: self._read(self._absent()) or None,
                lambda: _absent_text(self._absent(), self._store),
            )
            # Read them all again, since a worker may have timed out and retried meanwhile.
            self._read(list(self._others))
            self._withdraw()
            yield [self._answers[rank] for rank in self._others]
        except BaseException as error:
            failure = {"error": Fail.of(error).kind, "text": f"rank 0 could not start the job: {error}"}
            with contextlib.suppress(KVStoreError):
                self._withdraw()
                for answer in self._answers.values():
                    self._store.set(f"reply.{answer.nonce}", _encode(failure))
                if self._store.master and isinstance(error, Exception):
                    self._await_readers()
            raise

    def reply(self, answer: WorkerInfo, reply: ServerInfo) -> None:
        self._store.set(f"reply.{answer.nonce}", _encode(reply))

    def _await_readers(self) -> None:
        """Wait until the replies are read, since the launcher's store may be hosted by this process."""
        replies = [f"reply.{answer.nonce}" for answer in self._answers.values()]
        Deadline(HEARTBEAT_TIMEOUT_S).poll(
            lambda: not any(map(self._store.get, replies)) or None, lambda: "the others to read the error"
        )

    def _absent(self) -> list[int]:
        return [rank for rank in self._others if rank not in self._answers]

    def _read(self, ranks: list[int]) -> bool:
        for rank in ranks:
            if entry := _decode(self._store, f"answer.{self._call}.{rank}"):
                self._answers[rank] = WorkerInfo(*_fields(entry, WorkerInfo, self._store))
        return not self._absent()

    def _withdraw(self) -> None:
        self._store.delete("call")
        for rank in self._answers:
            self._store.delete(f"answer.{self._call}.{rank}")


def check_in(
    store: LauncherStore, rank: int, workers: int, answer: WorkerInfo, deadline: Deadline
) -> ServerInfo:
    """The exchange for ranks 1 and up: send this worker's address, and wait for rank 0's reply."""
    answer = answer._replace(nonce=secrets.token_hex(16))
    answered = None

    def attempt() -> Any:
        nonlocal answered
        if (call := _decode(store, "call")) not in (None, answered):
            store.set(f"answer.{call}.{rank}", _encode(answer))
            answered = call
        return _decode(store, f"reply.{answer.nonce}")

    def lacking() -> str:
        if answered is None:
            return _absent_text([0], store)
        if _decode(store, "call") != answered:
            return "rank 0 to start its server"
        absent = [other for other in range(1, workers) if not store.get(f"answer.{answered}.{other}")]
        return _absent_text(absent or [0], store)

    entry = deadline.poll(attempt, lacking)
    # If the reply is an error, rank 0 may have exited, and the launcher's store with it.
    with contextlib.suppress(KVStoreError):
        store.delete(f"reply.{answer.nonce}")
    if isinstance(entry, dict):
        raise Fail(str(entry.get("error")), str(entry.get("text"))).error()
    return ServerInfo(*_fields(entry, ServerInfo, store))


def _absent_text(ranks: list[int], store: LauncherStore) -> str:
    return f"{ranks_text(ranks)} to call kvstore.create() and come to {store.name}"


def _encode(entry: object) -> bytes:
    return json.dumps(entry).encode()


def _decode(store: LauncherStore, key: str) -> Any:
    data = store.get(key)
    try:
        return None if data is None else json.loads(data)
    except ValueError:
        raise _unreadable(store) from None


def _fields(entry: Any, form: type, store: LauncherStore) -> list[Any]:
    if not isinstance(entry, list) or list(map(type, entry)) != list(form.__annotations__.values()):
        raise _unreadable(store)
    return entry


def _unreadable(store: LauncherStore) -> ProtocolError:
    return ProtocolError(f"cannot parse an entry in {store.name}. Run one version of kvserver everywhere.")
