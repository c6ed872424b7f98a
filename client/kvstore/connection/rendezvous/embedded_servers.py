"""Starts the servers of a job that has no dedicated ones.

The lowest rank on each host that all others can reach starts one server. The first of those is also the
coordinator.
"""

import contextlib
import logging
import secrets
import time
from collections.abc import Iterator

from kvserver.core.names import ranks_text
from kvserver.deadline import Deadline
from kvserver.environment import number, switch
from kvserver.errors import AuthError, ServerLost, Timeout
from kvserver.launch.hosted_server import HostedServer, await_ports
from kvserver.limits import HEARTBEAT_TIMEOUT_S
from kvserver.network.survey import Node, Survey
from kvserver.transport.address import LOOPBACK, Address
from kvserver.transport.auth import read_token
from kvserver.transport.interfaces import ListenOptions
from kvserver.transport.reachability import find
from kvstore.connection.rendezvous.address_exchange import AddressExchange, ServerInfo, WorkerInfo
from kvstore.connection.rendezvous.host_survey import probing, survey_of
from kvstore.connection.rendezvous.launchers import Launch, launcher_pid
from kvstore.connection.rendezvous.token_exchange import TokenRecipient, seal

logger = logging.getLogger("kvstore")


@contextlib.contextmanager
def embed(launch: Launch, deadline: Deadline, heartbeat_s: float) -> Iterator[tuple[Address, str]]:
    """Yield the coordinator's address and token. If the `with` block raises, stop this worker's server."""
    embedding = _EmbeddedStart(launch, deadline, heartbeat_s)
    try:
        yield embedding.meet()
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
        self._exchange = exchange = AddressExchange(launch, deadline)
        # On one machine the workers use their user's token. None is passed through the launcher's store, so
        # being able to write to that store gives no access to the job.
        self._one_machine = launch.one_host or number("LOCAL_WORLD_SIZE") == launch.workers
        self._recipient = TokenRecipient()
        exchange.own = exchange.own._replace(
            has_token=bool(self._token),
            wants_encryption=bool(switch("KV_ENCRYPT")),
            public_key=self._recipient.public_key,
        )
        exchange.handlers |= {"await_ports": self._await_ports, "coordinate": self._coordinate}

    def meet(self) -> tuple[Address, str]:
        with probing(self._exchange):
            reply = self._exchange.check_in() if self._launch.rank else self._lead()
        self._take_token(reply.token)
        # The coordinator was listening a moment ago, so a long wait would not help.
        wait_s = min(HEARTBEAT_TIMEOUT_S, self._deadline.left_s)
        try:
            coordinator, _ = find(Address.parse(reply.coordinator), wait_s, time.monotonic())
        except Timeout as error:
            raise ServerLost(
                f"a worker has started the job's coordinator, but {error}. If that worker still runs, "
                "choose a port that is open with KV_PORT, or another network with KV_INTERFACE."
            ) from None
        if reply.bind:
            flags = [f"--join={coordinator}", f"--bind={reply.bind}", f"--timeout={wait_s}"]
            self._serve(flags, reply.advertise)
        return coordinator, self._token

    def _lead(self) -> ServerInfo:
        """Choose the servers' hosts, and tell every rank. Return what rank 0 is to do."""
        exchange = self._exchange
        with exchange.collected() as everyone:
            _check_tokens(everyone)
            made = "" if self._token or self._one_machine else secrets.token_hex()
            self._token = self._token or made
            envelopes = [made and seal(made, one.public_key) for one in everyone]
            survey = survey_of(exchange, everyone)
            ports = survey.ports
            first, *others = self._choose_hosts(survey)
            encrypt = any(one.wants_encryption for one in everyone)
            job = len(everyone), 1 + len(others), encrypt, envelopes[first.number]
            place = first.listen_host, first.address, ports.control, ports.data
            port = exchange.ask({first.number: ["coordinate", *place, *job]})[first.number]
            coordinator = str(Address(first.address, port))
            servers = {
                node.number: (str(Address(node.listen_host, ports.data)), node.address) for node in others
            }
            replies = [
                ServerInfo(coordinator, envelopes[rank], *servers.get(rank, ()))
                for rank in range(len(everyone))
            ]
            for rank, reply in enumerate(replies[1:], 1):
                exchange.reply(rank, reply)
        logger.info("started the job's coordinator at %s", coordinator)
        return replies[0]

    def _choose_hosts(self, survey: Survey) -> list[Node]:
        """Those that all can reach, beginning with the coordinator's."""
        nodes, ports = survey.nodes, survey.ports
        host = LOOPBACK if len(nodes) == 1 else "0.0.0.0"
        if ports.control:
            wanted = {
                node.number: [ports.data] if node.number else [ports.control, ports.data] for node in nodes
            }
            survey.ask({rank: ["await_ports", host, own] for rank, own in wanted.items()})
        with survey:
            survey.find_paths(nodes)
        return survey.choose_servers(nodes)

    def _await_ports(self, host: str, ports: list[int]) -> None:
        host = host if host == LOOPBACK else self._listen_options.host or host
        await_ports([Address(host, port) for port in ports], self._deadline)

    def _coordinate(
        self,
        host: str,
        advertise: str,
        port: int,
        data_port: int,
        workers: int,
        servers: int,
        encrypt: bool,
        token: str,
    ) -> int:
        """Start the coordinator, and return its port."""
        self._take_token(token)
        flags = [f"--bind={Address(host, port)}", f"--data-port={data_port}"]
        flags += [f"--workers={workers}", f"--servers={servers}", *["--encrypt"] * encrypt]
        return self._serve(flags, advertise).port

    def _take_token(self, envelope: str) -> None:
        if not (self._token or self._one_machine):
            self._token = self._recipient.open(envelope)

    def _serve(self, flags: list[str], advertise: str) -> Address:
        flags = [*flags, f"--advertise={Address(advertise, 0)}", f"--heartbeat-timeout={self._heartbeat_s}"]
        self.server = HostedServer(flags, self._token, launcher_pid(self._launch))
        self.server.await_end_at_exit(self._deadline.timeout_s)
        return self.server.address(self._deadline)


def _check_tokens(everyone: list[WorkerInfo]) -> None:
    without = [rank for rank, answer in enumerate(everyone) if not answer.has_token]
    if 0 < len(without) < len(everyone):
        raise AuthError(
            f"KV_TOKEN is set for some workers, but not for {ranks_text(without)}. Set it on every "
            "machine; Open MPI passes it on with `-x KV_TOKEN`."
        )
