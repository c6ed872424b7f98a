"""Exchanges addresses at startup: rank 0 learns the workers', and they learn the coordinator's.

The launcher's store may hold stale entries from restarts and earlier jobs, and no counter is known to agree
on all hosts. So each side trusts only an entry whose key contains a nonce that it has just drawn (N or M):

rank 0                                  each other rank
job = its name, call = N        ->
                                <-      answer.N.RANK = `WorkerInfo`, with M
request.M = a name, arguments   ->                                               (any number of times)
                                <-      result.M
reply.M = `ServerInfo`          ->

A rank that has answered a stale N gets no reply, and answers again when N changes. A rank whose job has
another name does not answer.
"""

import contextlib
import json
import secrets
import socket
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from kvserver.core.names import ranks_text
from kvserver.deadline import Deadline
from kvserver.errors import KVStoreError, Mismatch, ProtocolError
from kvserver.limits import HEARTBEAT_TIMEOUT_S
from kvserver.network.prober import Request
from kvserver.transport.address import host_id
from kvserver.transport.interfaces import own_address_toward
from kvserver.wire.control import Fail
from kvserver.wire.framing import BANNER
from kvstore.connection.rendezvous.job_ids import job_name
from kvstore.connection.rendezvous.launcher_store import open_launcher_store
from kvstore.connection.rendezvous.launchers import Launch, advice_on_missing


class WorkerInfo(NamedTuple):
    version: str
    host: str
    """Equal for workers that can share a server on loopback."""
    hostname: str
    address: str
    """The worker's address on its route to the launcher's store. Empty if unknown."""
    has_dedicated_servers: bool = False
    has_token: bool = False
    wants_encryption: bool = False
    public_key: str = ""
    nonce: str = ""


class ServerInfo(NamedTuple):
    coordinator: str = ""
    token: str = ""
    """The job's token, encrypted for this worker. Empty if the workers already have one."""
    bind: str = ""
    """Where this worker's server is to listen. Empty if it starts none, or has started the coordinator."""
    advertise: str = ""
    """Where the others reach that server."""


class UnevenAddress(Mismatch):
    """Some workers have `KV_ADDRESS`, and others do not."""


class AddressExchange:
    """Rank 0 uses `collected`, `ask` and `reply`, and the other ranks `check_in`."""

    def __init__(self, launch: Launch, deadline: Deadline) -> None:
        self.store = open_launcher_store(launch, deadline)
        address = own_address_toward(self.store.master)
        self.own = WorkerInfo(BANNER.decode(), host_id(), socket.gethostname(), address)
        self.handlers: dict[str, Callable[..., Any]] = {}
        """What rank 0 may ask of this worker."""
        self._launch = launch
        self._deadline = deadline
        self._call = secrets.token_hex(16)
        self._others = range(1, launch.workers)
        self._answers: dict[int, WorkerInfo] = {}

    @contextlib.contextmanager
    def collected(self) -> Iterator[list[WorkerInfo]]:
        """Wait for all ranks' answers. An error, here or in the `with` block, is sent to them."""
        try:
            self._set("job", job_name(self._launch))
            self._set("call", self._call)
            self._await(lambda: self._read(self._absent()) or None, self._absent)
            # Read them all again, since a worker may have timed out and retried meanwhile.
            self._read(list(self._others))
            self._withdraw()
            everyone = [self.own, *(self._answers[rank] for rank in self._others)]
            _check_alike(everyone)
            yield everyone
        except BaseException as error:
            kind = UnevenAddress.__name__ if isinstance(error, UnevenAddress) else Fail.of(error).kind
            with contextlib.suppress(KVStoreError):
                self._withdraw()
                for answer in self._answers.values():
                    failure = {"error": kind, "text": f"rank 0 could not start the job: {error}"}
                    self._set(f"reply.{answer.nonce}", failure)
                if isinstance(error, Exception):
                    self.await_readers()
            raise

    def ask(self, requests: Mapping[int, Request]) -> dict[int, Any]:
        """Have these ranks run their `handlers`, all at once, and return the results."""
        waiting = {rank: self._answers[rank].nonce for rank in requests if rank}
        for rank, nonce in waiting.items():
            self._set(f"request.{nonce}", requests[rank])
        results = {0: self._handle(requests[0])} if 0 in requests else {}

        def attempt() -> bool | None:
            for rank, nonce in list(waiting.items()):
                if outcome := self._take(f"result.{nonce}"):
                    if "error" in outcome:
                        raise _error_in(outcome)
                    results[rank] = outcome["result"]
                    del waiting[rank]
            return None if waiting else True

        self._await(attempt, lambda: list(waiting), "to answer rank 0 in")
        return results

    def reply(self, rank: int, reply: ServerInfo) -> None:
        self._set(f"reply.{self._answers[rank].nonce}", reply)

    def await_readers(self) -> None:
        """Wait until the replies are read, since the launcher's store may be hosted by this process."""
        replies = [f"reply.{answer.nonce}" for answer in self._answers.values() if self.store.master]
        Deadline(HEARTBEAT_TIMEOUT_S).poll(
            lambda: not any(map(self.store.get, replies)) or None, lambda: "the others to read rank 0's reply"
        )

    def check_in(self) -> ServerInfo:
        """Send `own`, do what rank 0 asks, and return its reply."""
        nonce, answered = secrets.token_hex(16), None

        def attempt() -> Any:
            nonlocal answered
            if (call := self._get("call")) not in (None, answered):
                self._check_job()
                self._set(f"answer.{call}.{self._launch.rank}", self.own._replace(nonce=nonce))
                answered = call
            if (reply := self._get(f"reply.{nonce}")) is None and (request := self._take(f"request.{nonce}")):
                self._set(f"result.{nonce}", self._outcome(request))
                return False  # More may follow at once, so begin again with short pauses.
            return reply

        def absent() -> list[int]:
            if answered is None:
                return [0]
            if self._get("call") != answered:
                return []
            return [other for other in self._others if not self.store.get(f"answer.{answered}.{other}")] or [
                0
            ]

        while (entry := self._await(attempt, absent)) is False:
            pass
        # If the reply is an error, rank 0 may have exited, and the launcher's store with it.
        with contextlib.suppress(KVStoreError):
            self.store.delete(f"reply.{nonce}")
        if isinstance(entry, dict):
            raise _error_in(entry)
        return ServerInfo(*self._fields(entry, ServerInfo, 0))

    def _check_job(self) -> None:
        if (theirs := self._get("job")) not in (None, own := job_name(self._launch)):
            raise Mismatch(
                f"{self.store.name} belongs to another job: its rank 0 has {theirs or 'no id'}, and this "
                f"worker has {own or 'no id'}. Give each job a MASTER_PORT of its own or, if the two are one "
                "job, give all its workers the same KV_JOB_ID."
            )

    def _handle(self, request: Request) -> Any:
        name, *arguments = request
        if name not in self.handlers:
            raise Mismatch("rank 0 runs another program. Start the same command for every worker.")
        return self.handlers[name](*arguments)

    def _outcome(self, request: Request) -> dict[str, Any]:
        try:
            return {"result": self._handle(request)}
        except KVStoreError as error:
            return {"error": Fail.of(error).kind, "text": f"on {self.own.hostname}: {error}"}

    def _await(
        self,
        attempt: Callable[[], Any],
        absent: Callable[[], list[int]],
        to_do: str = "to call kvstore.create() and come to",
    ) -> Any:
        """`absent` gives the ranks that are waited for, or none if all have met."""

        def what() -> str:
            ranks = absent()
            return (
                f"{ranks_text(ranks)} {to_do} {self.store.name}" if ranks else "rank 0 to start the servers"
            )

        return self._deadline.poll(attempt, what, lambda: advice_on_missing(self._launch, absent() or [0]))

    def _absent(self) -> list[int]:
        return [rank for rank in self._others if rank not in self._answers]

    def _read(self, ranks: list[int]) -> bool:
        for rank in ranks:
            if entry := self._get(f"answer.{self._call}.{rank}"):
                self._answers[rank] = WorkerInfo(*self._fields(entry, WorkerInfo, rank))
        return not self._absent()

    def _withdraw(self) -> None:
        self.store.delete("call")
        self.store.delete("job")
        for rank in self._answers:
            self.store.delete(f"answer.{self._call}.{rank}")

    def _set(self, key: str, entry: object) -> None:
        self.store.set(key, json.dumps(entry).encode())

    def _get(self, key: str) -> Any:
        data = self.store.get(key)
        try:
            return None if data is None else json.loads(data)
        except ValueError:
            raise ProtocolError(f"cannot parse an entry in {self.store.name}") from None

    def _take(self, key: str) -> Any:
        if (entry := self._get(key)) is not None:
            self.store.delete(key)
        return entry

    def _fields(self, entry: Any, form: type, rank: int) -> list[Any]:
        if not isinstance(entry, list) or list(map(type, entry)) != list(form.__annotations__.values()):
            raise Mismatch(
                f"rank {rank} runs another version of kvserver than {self.own.hostname}, which has "
                f"{self.own.version}. Install the same version on every machine."
            )
        return entry


def _error_in(entry: dict[str, Any]) -> KVStoreError:
    kind, text = str(entry.get("error")), str(entry.get("text"))
    return UnevenAddress(text) if kind == UnevenAddress.__name__ else Fail(kind, text).error()


def _check_alike(everyone: list[WorkerInfo]) -> None:
    first = everyone[0]
    for rank, other in enumerate(everyone):
        if other.version != first.version:
            raise Mismatch(
                f"rank {rank} on {other.hostname} has another version, {other.version}, and rank 0 on "
                f"{first.hostname} has {first.version}. Install the same version on every machine."
            )
    without = [rank for rank, one in enumerate(everyone) if not one.has_dedicated_servers]
    if 0 < len(without) < len(everyone):
        raise UnevenAddress(
            f"KV_ADDRESS is set for some workers, but not for {ranks_text(without)}, on "
            f"{everyone[without[0]].hostname}. Set it on every node to use dedicated servers, or on none."
        )
