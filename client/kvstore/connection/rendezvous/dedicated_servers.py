"""Explains the mistakes that keep a launcher's workers waiting for dedicated servers."""

import contextlib
import threading
from collections.abc import Iterator

from kvserver.deadline import Deadline
from kvserver.environment import number
from kvserver.errors import JobEnded, KVStoreError, ServerLost, Timeout, WorkerLost
from kvserver.limits import HEARTBEAT_TIMEOUT_S
from kvserver.transport.address import Address
from kvserver.transport.reachability import find
from kvstore.connection.rendezvous.address_exchange import AddressExchange, ServerInfo, UnevenAddress
from kvstore.connection.rendezvous.launcher_store import has_open_store
from kvstore.connection.rendezvous.launchers import Launch

# A start that is quicker than this never touches the launcher's store.
_COMPARE_AFTER_S = 3.0
# Enough for a shell loop or a service manager to start the servers again.
_RESTART_S = 20.0


class _JoinEnded(BaseException):
    """Ends the comparison. The other workers are not waited for, as they would be after an `Exception`."""


@contextlib.contextmanager
def comparing_addresses(launch: Launch, deadline: Deadline) -> Iterator[None]:
    """While the block joins the job, end its wait if some workers have no `KV_ADDRESS`.

    Those wait in the launcher's store to start embedded servers, so all workers meet there.
    """
    if launch.workers == 1 or not has_open_store(launch):
        yield
        return
    own_deadline = Deadline(deadline.timeout_s)

    def compare() -> None:
        with contextlib.suppress(_JoinEnded, KVStoreError):
            try:
                _meet(launch, own_deadline)
            except UnevenAddress as error:
                deadline.error = error

    timer = threading.Timer(_COMPARE_AFTER_S, compare)
    timer.name, timer.daemon = "kvstore-address-check", True
    timer.start()
    try:
        yield
    finally:
        own_deadline.error = _JoinEnded()
        timer.cancel()
        timer.join(HEARTBEAT_TIMEOUT_S)


@contextlib.contextmanager
def explaining_restarts(address: Address, deadline: Deadline) -> Iterator[None]:
    """After a restart by torchrun, do not wait long for servers that ended with the last workers."""
    if not number("TORCHELASTIC_RESTART_COUNT"):
        yield
        return
    try:
        find(address, min(_RESTART_S, deadline.timeout_s), deadline.began_s)
        yield
    except (JobEnded, ServerLost, Timeout, WorkerLost) as error:
        raise type(error)(
            f"{str(error).rstrip('.')}. torchrun has restarted its workers, but dedicated servers end with "
            "their job. Start server 0 with --persistent, or start all servers again whenever they exit."
        ) from None


def _meet(launch: Launch, deadline: Deadline) -> None:
    exchange = AddressExchange(launch, deadline)
    exchange.own = exchange.own._replace(has_dedicated_servers=True)
    if launch.rank:
        exchange.check_in()
        return
    with exchange.collected():
        for rank in range(1, launch.workers):
            exchange.reply(rank, ServerInfo())
