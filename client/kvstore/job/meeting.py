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
from kvserver.errors import KVStoreError, ProtocolError, rebuild
from kvserver.limits import HEARTBEAT_TIMEOUT_S
from kvstore.job.boards import Board
from kvstore.job.deadline import Deadline


class Answer(NamedTuple):
    host: str
    """Equal for workers that can share a server on loopback."""
    address: str
    """The worker's own, on the way to the board. Empty if unknown."""
    has_token: bool
    wants_encryption: bool
    public_key: str
    nonce: str = ""


class Reply(NamedTuple):
    coordinator: str
    token: str
    """In an envelope for this worker. Empty if the workers have their own."""
    serves: bool
    """Whether this worker starts the server of its host."""


class Roll:
    """Rank 0's side."""

    def __init__(self, board: Board, workers: int, deadline: Deadline) -> None:
        self._board = board
        self._deadline = deadline
        self._call = secrets.token_hex(16)
        self._others = range(1, workers)
        self._answers: dict[int, Answer] = {}

    @contextlib.contextmanager
    def called(self) -> Iterator[list[Answer]]:
        """Wait for the answers of ranks 1 and up. They are told of an error, also one in the body."""
        try:
            self._board.set("call", _encode(self._call))
            self._deadline.poll(
                lambda: self._read(self._absent()) or None,
                lambda: _absent_text(self._absent(), self._board),
            )
            # A worker may have given up and come again meanwhile.
            self._read(list(self._others))
            self._withdraw()
            yield [self._answers[rank] for rank in self._others]
        except BaseException as error:
            failure = {"error": type(error).__name__, "text": f"rank 0 could not start the job: {error}"}
            with contextlib.suppress(KVStoreError):
                self._withdraw()
                for answer in self._answers.values():
                    self._board.set(f"reply.{answer.nonce}", _encode(failure))
                if self._board.master and isinstance(error, Exception):
                    self._await_readers()
            raise

    def reply(self, answer: Answer, reply: Reply) -> None:
        self._board.set(f"reply.{answer.nonce}", _encode(reply))

    def _await_readers(self) -> None:
        """A board on the network may live in this process, and would take the replies with it."""
        replies = [f"reply.{answer.nonce}" for answer in self._answers.values()]
        Deadline(HEARTBEAT_TIMEOUT_S).poll(
            lambda: not any(map(self._board.get, replies)) or None, lambda: "the others to read the error"
        )

    def _absent(self) -> list[int]:
        return [rank for rank in self._others if rank not in self._answers]

    def _read(self, ranks: list[int]) -> bool:
        for rank in ranks:
            if note := _decode(self._board, f"answer.{self._call}.{rank}"):
                self._answers[rank] = Answer(*_fields(note, Answer, self._board))
        return not self._absent()

    def _withdraw(self) -> None:
        self._board.delete("call")
        for rank in self._answers:
            self._board.delete(f"answer.{self._call}.{rank}")


def attend(board: Board, rank: int, workers: int, answer: Answer, deadline: Deadline) -> Reply:
    """The side of every other rank."""
    answer = answer._replace(nonce=secrets.token_hex(16))
    answered = None

    def attempt() -> Any:
        nonlocal answered
        if (call := _decode(board, "call")) not in (None, answered):
            board.set(f"answer.{call}.{rank}", _encode(answer))
            answered = call
        return _decode(board, f"reply.{answer.nonce}")

    def lacking() -> str:
        if answered is None:
            return _absent_text([0], board)
        if _decode(board, "call") != answered:
            return "rank 0 to start its server"
        absent = [other for other in range(1, workers) if not board.get(f"answer.{answered}.{other}")]
        return _absent_text(absent or [0], board)

    note = deadline.poll(attempt, lacking)
    # Rank 0 may have gone, with its board, if the reply is an error.
    with contextlib.suppress(KVStoreError):
        board.delete(f"reply.{answer.nonce}")
    if isinstance(note, dict):
        raise rebuild(str(note.get("error")), str(note.get("text")))
    return Reply(*_fields(note, Reply, board))


def _absent_text(ranks: list[int], board: Board) -> str:
    return f"{ranks_text(ranks)} to call kvstore.create() and come to {board.name}"


def _encode(note: object) -> bytes:
    return json.dumps(note).encode()


def _decode(board: Board, key: str) -> Any:
    data = board.get(key)
    try:
        return None if data is None else json.loads(data)
    except ValueError:
        raise _foreign(board) from None


def _fields(note: Any, form: type, board: Board) -> list[Any]:
    if not isinstance(note, list) or list(map(type, note)) != list(form.__annotations__.values()):
        raise _foreign(board)
    return note


def _foreign(board: Board) -> ProtocolError:
    return ProtocolError(f"cannot read a note in {board.name}. Do all machines run one version of kvserver?")
