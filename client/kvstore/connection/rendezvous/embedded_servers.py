"""Starts the servers of a job that has no dedicated ones.

The lowest rank on each host starts one server. Rank 0's server is also the coordinator.
"""

import contextlib
import logging
import secrets
import time
from collections.abc import Iterator

from kvserver.core.names import ranks_text
from kvserver.deadline import Deadline
from kvserver.environment import number, switch
from kvserver.errors import AuthError, KVStoreError, Mismatch, ServerLost, Timeout
from kvserver.launch.hosted_server import HostedServer, await_ports
from kvserver.limits import HEARTBEAT_TIMEOUT_S
from kvserver.transport.address import LOOPBACK, Address, host_id
from kvserver.transport.auth import read_token
from kvserver.transport.interfaces import ListenOptions, own_address_toward
from kvserver.transport.reachability import find
from kvstore.connection.rendezvous.address_exchange import AddressExchange, ServerInfo, WorkerInfo, check_in
from kvstore.connection.rendezvous.launcher_store import open_launcher_store
from kvstore.connection.rendezvous.launchers import Launch, launcher_pid
from kvstore.connection.rendezvous.token_exchange import TokenRecipient, seal

logger = logging.getLogger("kvstore")


@contextlib.contextmanager
def embed(launch: Launch, deadline: Deadline, heartbeat_s: float) -> Iterator[tuple[Address, str]]:
    """Yield the coordinator's address and token. If the `with` block raises, stop this worker's server."""
    embedding = _EmbeddedStart(launch, deadline, heartbeat_s)
    try:
        yield embedding.lead() if launch.rank == 0 else embedding.follow()
    except BaseException:
        if embedding.server:
            embedding.server.stop()
        raise


class _EmbeddedStart:
    def __init__(self, launch: Launch, deadline: Deadline, heartbeat_s: float) -> None:
        self.server: HostedServer | None = None
        self._launch = launch
        self._deadline = deadline
        self._heartbeat_s = heartbeat_s
        self._listen_options = ListenOptions.read()
        self._token = read_token()
        self._store = open_launcher_store(launch, deadline)
        # On one machine the workers use their user's token. None is passed through the launcher's store, so
        # being able to write to that store gives no access to the job.
        self._one_machine = launch.one_host or number("LOCAL_WORLD_SIZE") == launch.workers
        self._recipient = TokenRecipient()
        options = bool(self._token), bool(switch("KV_ENCRYPT")), self._recipient.public_key
        self._own = WorkerInfo(host_id(), own_address_toward(self._store.master), *options)

    def lead(self) -> tuple[Address, str]:
        exchange = AddressExchange(self._store, self._launch.workers, self._deadline)
        with exchange.collected() as others:
            everyone = [self._own, *others]
            _check_tokens(everyone)
            firsts = {answer.host: answer for answer in reversed(everyone)}
            made = "" if self._token or self._one_machine else secrets.token_hex()
            self._token = self._token or made
            host = self._public_host(others) if len(firsts) > 1 else LOOPBACK
            control = Address(host, self._listen_options.control_port)
            await_ports([control, Address(host, self._listen_options.data_port)], self._deadline)
            flags = [f"--bind={control}", f"--workers={len(everyone)}", f"--servers={len(firsts)}"]
            flags += ["--encrypt"] * any(answer.wants_encryption for answer in everyone)
            coordinator = self._serve([*flags, f"--data-port={self._listen_options.data_port}"])
            for answer in others:
                envelope = made and seal(made, answer.public_key)
                exchange.reply(answer, ServerInfo(str(coordinator), envelope, firsts[answer.host] is answer))
        logger.info("started the job's coordinator at %s", coordinator)
        return coordinator, self._token

    def follow(self) -> tuple[Address, str]:
        reply = check_in(self._store, self._launch.rank, self._launch.workers, self._own, self._deadline)
        if not (self._token or self._one_machine):
            self._token = self._recipient.open(reply.token)
        # The coordinator was listening a moment ago, so a long wait would not help.
        wait_s = min(HEARTBEAT_TIMEOUT_S, self._deadline.left_s)
        try:
            coordinator, interface = find(Address.parse(reply.coordinator), wait_s, time.monotonic())
        except Timeout as error:
            raise ServerLost(
                f"rank 0 has started the job's coordinator, but {error}. If rank 0 still runs, choose a "
                "port that is open with KV_PORT, or another network with KV_INTERFACE."
            ) from None
        if reply.serves:
            data = Address(self._chosen_host() or interface, self._listen_options.data_port)
            await_ports([data], self._deadline)
            self._serve([f"--join={coordinator}", f"--bind={data}", f"--timeout={wait_s}"])
        return coordinator, self._token

    def _serve(self, flags: list[str]) -> Address:
        flags = [*flags, f"--heartbeat-timeout={self._heartbeat_s}"]
        self.server = HostedServer(flags, self._token, launcher_pid(self._launch))
        self.server.await_end_at_exit(self._deadline.timeout_s)
        return self.server.address(self._deadline)

    def _chosen_host(self) -> str:
        if self._listen_options.host and Address(self._listen_options.host, 0).is_loopback:
            raise Mismatch("KV_INTERFACE names the loopback interface, but the job spans several machines")
        return self._listen_options.host

    def _public_host(self, others: list[WorkerInfo]) -> str:
        # MASTER_ADDR often resolves to loopback on its own machine, so fall back to our address on the route
        # to another machine.
        addresses = (own_address_toward(answer.address) for answer in others if answer.host != self._own.host)
        if host := self._chosen_host() or self._own.address or next(filter(None, addresses), ""):
            return host
        raise KVStoreError("cannot tell which network joins the job's machines. Set KV_INTERFACE.")


def _check_tokens(everyone: list[WorkerInfo]) -> None:
    without = [rank for rank, answer in enumerate(everyone) if not answer.has_token]
    if 0 < len(without) < len(everyone):
        raise AuthError(
            f"KV_TOKEN is set for some workers, but not for {ranks_text(without)}. Set it on every "
            "machine; Open MPI passes it on with `-x KV_TOKEN`."
        )
