"""How rank 0 learns where the other workers are, and they learn where its server is.

A board outlives restarts and earlier jobs of the same processes, and no counter is known to agree on all
hosts. So each side believes only a note that is filed under a random number that it has just drawn:

rank 0                                  each other rank
call = N                        ->
                                <-      answer.N.RANK = where I am, and M
reply.M = where the server is   ->

A rank that has answered an old call gets no reply, and answers again when the call changes.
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
    """The worker's own, on the way to the board. Empty if unknown."""
    has_token: bool
    wants_encryption: bool
    public_key: str
    nonce: str = ""


class ServerInfo(NamedTuple):
    coordinator: str
    token: str
    """In an envelope for this worker. Empty if the workers have their own."""
    serves: bool
    """Whether this worker starts the server of its host."""


class AddressExchange:
    """Rank 0's side."""

    def __init__(self, store: LauncherStore, workers: int, deadline: Deadline) -> None:
        self._store = store
        self._deadline = deadline
        self._call = secrets.token_hex(16)
        self._others = range(1, workers)
        self._answers: dict[int, WorkerInfo] = {}

    @contextlib.contextmanager
    def collected(self) -> Iterator[list[WorkerInfo]]:
        """Wait for the answers of ranks 1 and up. They are told of an error, also one in the body."""
        try:
            self._store.set("call", _encode(self._call))
            self._deadline.poll(
                lambda: self._read(self._absent()) or None,
                lambda: _absent_text(self._absent(), self._store),
            )
            # A worker may have given up and come again meanwhile.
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
        """A board on the network may live in this process, and would take the replies with it."""
        replies = [f"reply.{answer.nonce}" for answer in self._answers.values()]
        Deadline(HEARTBEAT_TIMEOUT_S).poll(
            lambda: not any(map(self._store.get, replies)) or None, lambda: "the others to read the error"
        )

    def _absent(self) -> list[int]:
        return [rank for rank in self._others if rank not in self._answers]

    def _read(self, ranks: list[int]) -> bool:
        for rank in ranks:
            if note := _decode(self._store, f"answer.{self._call}.{rank}"):
                self._answers[rank] = WorkerInfo(*_fields(note, WorkerInfo, self._store))
        return not self._absent()

    def _withdraw(self) -> None:
        self._store.delete("call")
        for rank in self._answers:
            self._store.delete(f"answer.{self._call}.{rank}")


def check_in(
    store: LauncherStore, rank: int, workers: int, answer: WorkerInfo, deadline: Deadline
) -> ServerInfo:
    """The side of every other rank."""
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

    note = deadline.poll(attempt, lacking)
    # Rank 0 may have gone, with its board, if the reply is an error.
    with contextlib.suppress(KVStoreError):
        store.delete(f"reply.{answer.nonce}")
    if isinstance(note, dict):
        raise Fail(str(note.get("error")), str(note.get("text"))).error()
    return ServerInfo(*_fields(note, ServerInfo, store))


def _absent_text(ranks: list[int], store: LauncherStore) -> str:
    return f"{ranks_text(ranks)} to call kvstore.create() and come to {store.name}"


def _encode(note: object) -> bytes:
    return json.dumps(note).encode()


def _decode(store: LauncherStore, key: str) -> Any:
    data = store.get(key)
    try:
        return None if data is None else json.loads(data)
    except ValueError:
        raise _foreign(store) from None


def _fields(note: Any, form: type, store: LauncherStore) -> list[Any]:
    if not isinstance(note, list) or list(map(type, note)) != list(form.__annotations__.values()):
        raise _foreign(store)
    return note


def _foreign(store: LauncherStore) -> ProtocolError:
    return ProtocolError(f"cannot read a note in {store.name}. Do all machines run one version of kvserver?")
