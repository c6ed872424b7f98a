"""A job without dedicated servers: the lowest rank on each host starts one, and rank 0's coordinates."""

import contextlib
import logging
import secrets
import time
from collections.abc import Iterator

from kvserver.core.names import ranks_text
from kvserver.environment import number, switch
from kvserver.errors import AuthError, KVStoreError, Mismatch, ServerLost, Timeout
from kvserver.limits import HEARTBEAT_TIMEOUT_S
from kvserver.transport.address import LOOPBACK, Address, host_id
from kvserver.transport.auth import read_token
from kvserver.transport.reach import find
from kvstore.job.boards import open_board
from kvstore.job.deadline import Deadline
from kvstore.job.envelopes import Recipient, seal
from kvstore.job.hosting import HostedServer, await_ports
from kvstore.job.interfaces import Wishes, toward
from kvstore.job.launchers import Launch, launcher_pid
from kvstore.job.meeting import Answer, Reply, Roll, attend

logger = logging.getLogger("kvstore")


@contextlib.contextmanager
def embed(launch: Launch, deadline: Deadline, heartbeat_s: float) -> Iterator[tuple[Address, str]]:
    """Give the coordinator's address and the token. If the body fails to join, this worker's server ends."""
    embedding = _Embedding(launch, deadline, heartbeat_s)
    try:
        yield embedding.lead() if launch.rank == 0 else embedding.follow()
    except BaseException:
        if embedding.server:
            embedding.server.stop()
        raise


class _Embedding:
    def __init__(self, launch: Launch, deadline: Deadline, heartbeat_s: float) -> None:
        self.server: HostedServer | None = None
        self._launch = launch
        self._deadline = deadline
        self._heartbeat_s = heartbeat_s
        self._wishes = Wishes.read()
        self._token = read_token()
        self._board = open_board(launch, deadline)
        # Then they have their user's token, and whoever writes to the launcher's store gains nothing.
        self._one_machine = launch.one_host or number("LOCAL_WORLD_SIZE") == launch.workers
        self._recipient = Recipient()
        wishes = bool(self._token), bool(switch("KV_ENCRYPT")), self._recipient.public_key
        self._own = Answer(host_id(), toward(self._board.master), *wishes)

    def lead(self) -> tuple[Address, str]:
        roll = Roll(self._board, self._launch.workers, self._deadline)
        with roll.called() as others:
            everyone = [self._own, *others]
            _check_tokens(everyone)
            firsts = {answer.host: answer for answer in reversed(everyone)}
            made = "" if self._token or self._one_machine else secrets.token_hex()
            self._token = self._token or made
            host = self._public_host(others) if len(firsts) > 1 else LOOPBACK
            control = Address(host, self._wishes.control_port)
            await_ports([control, Address(host, self._wishes.data_port)], self._deadline)
            flags = [f"--bind={control}", f"--workers={len(everyone)}", f"--servers={len(firsts)}"]
            flags += ["--encrypt"] * any(answer.wants_encryption for answer in everyone)
            coordinator = self._serve([*flags, f"--data-port={self._wishes.data_port}"])
            for answer in others:
                envelope = made and seal(made, answer.public_key)
                roll.reply(answer, Reply(str(coordinator), envelope, firsts[answer.host] is answer))
        logger.info("started the job's coordinator at %s", coordinator)
        return coordinator, self._token

    def follow(self) -> tuple[Address, str]:
        reply = attend(self._board, self._launch.rank, self._launch.workers, self._own, self._deadline)
        if not (self._token or self._one_machine):
            self._token = self._recipient.open(reply.token)
        # The coordinator was listening a moment ago, so a long wait would not help.
        patience_s = min(HEARTBEAT_TIMEOUT_S, self._deadline.left_s)
        try:
            coordinator, interface = find(Address.parse(reply.coordinator), patience_s, time.monotonic())
        except Timeout as error:
            raise ServerLost(
                f"rank 0 has started the job's coordinator, but {error}. If rank 0 still runs, choose a "
                "port that is open with KV_PORT, or another network with KV_INTERFACE."
            ) from None
        if reply.serves:
            data = Address(self._chosen_host() or interface, self._wishes.data_port)
            await_ports([data], self._deadline)
            self._serve([f"--join={coordinator}", f"--bind={data}", f"--timeout={patience_s}"])
        return coordinator, self._token

    def _serve(self, flags: list[str]) -> Address:
        flags = [*flags, f"--heartbeat-timeout={self._heartbeat_s}"]
        self.server = HostedServer(flags, self._token, launcher_pid(self._launch))
        self.server.await_end_at_exit(self._deadline.timeout_s)
        return self.server.address(self._deadline)

    def _chosen_host(self) -> str:
        if self._wishes.host and Address(self._wishes.host, 0).is_loopback:
            raise Mismatch("KV_INTERFACE names the loopback interface, but the job spans several machines")
        return self._wishes.host

    def _public_host(self, others: list[Answer]) -> str:
        # On its own machine, MASTER_ADDR often resolves to loopback. The way to another machine does not.
        ways = (toward(answer.address) for answer in others if answer.host != self._own.host)
        if host := self._chosen_host() or self._own.address or next(filter(None, ways), ""):
            return host
        raise KVStoreError("cannot tell which network joins the job's machines. Set KV_INTERFACE.")


def _check_tokens(everyone: list[Answer]) -> None:
    without = [rank for rank, answer in enumerate(everyone) if not answer.has_token]
    if 0 < len(without) < len(everyone):
        raise AuthError(
            f"KV_TOKEN is set for some workers, but not for {ranks_text(without)}. Set it on every "
            "machine; Open MPI passes it on with `-x KV_TOKEN`."
        )
