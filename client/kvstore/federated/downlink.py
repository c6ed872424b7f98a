"""An aggregator's side of its tier: hosts the job, lets members in, and runs their rounds."""

import logging
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

from kvserver.deadline import Deadline
from kvserver.errors import Mismatch
from kvserver.launch.hosted_server import HostedServer, await_ports
from kvserver.limits import SHUTDOWN_GRACE_S, WORKERS_MAX
from kvserver.transport.address import Address
from kvserver.wire.compression import checked_compression
from kvstore.checks import checked_count, checked_seconds
from kvstore.federated.local_model import LocalModel
from kvstore.federated.protocol import AVERAGING, LAYOUT_STATE, Announcement, JoinOptions, RoundReport
from kvstore.store import KVStore
from kvstore.training.averaging.models import SharedModel

logger = logging.getLogger("kvstore")

# New members enter only at a step boundary, so a waiting aggregator calls `next_step` this often.
_ADMIT_S = 0.1
_PORT_MAX = 65535


class Downlink:
    """Close it with a `with` statement."""

    shared: SharedModel
    _kv: KVStore

    def __init__(
        self,
        bind: str,
        access: JoinOptions,
        *,
        top: bool,
        round_timeout: float | None,
        compression: Mapping[str, Any] | None,
        encrypt: bool | None,
        data_port: int,
        advertise: str | None,
    ) -> None:
        self._bind = Address.parse(bind)
        self._access = access
        self._top = top
        self._round_timeout_s = None
        if round_timeout is not None:
            self._round_timeout_s = checked_seconds("round_timeout", round_timeout)
            if self._round_timeout_s >= access.timeout_s:
                raise Mismatch(
                    f"round_timeout ({self._round_timeout_s:g} s) must be less than timeout "
                    f"({access.timeout_s:g} s), which bounds every wait"
                )
        self._compression = compression
        checked_compression(compression)
        self._data_port = checked_count("data_port", data_port, most=_PORT_MAX)
        self._advertise = None if advertise is None else Address.parse(advertise, 0)
        self._encrypt = encrypt
        self._server: HostedServer | None = None
        self._address = ""
        self._between_rounds = False
        """Whether the members have passed a boundary, and wait for an announcement."""
        self._held: int | None = None
        """The version of the model that the server holds."""

    @property
    def members(self) -> int:
        """The number of members at the last `admit`."""
        return self._kv.num_workers - 1

    def listen(self) -> str:
        """Start the job if it is not running yet, and return its address."""
        if self._server is None:
            deadline = Deadline(self._access.timeout_s)
            await_ports([self._bind, self._bind._replace(port=self._data_port)], deadline)
            flags = [f"--bind={self._bind}", f"--data-port={self._data_port}"]
            flags += [f"--workers=1:{WORKERS_MAX}", "--start-wait=0", "--anchored"]
            flags += [f"--advertise={self._advertise}"] if self._advertise else []
            flags += [] if self._encrypt is None else ["--encrypt" if self._encrypt else "--no-encrypt"]
            server = HostedServer(flags, self._access.token, os.getpid())
            try:
                address = server.address(deadline)
                self._kv = self._access.join(str(address.reachable()), rank=0)
            except BaseException:
                server.stop()
                raise
            self._server, self._address = server, str(address)
        return self._address

    def serve(self, local: LocalModel, version: int = 0) -> None:
        """Put the model on the server. Call it once, before the first `admit`."""
        self.shared = local.shared_in(self._kv)
        self.shared.init()
        if self._top:
            self.shared.compress_replies()
        self._held = version
        self.shared.kv.set_gradient_compression(self._compression)
        self._kv.register_state(LAYOUT_STATE, local.layout)
        self._kv.enter()

    def admit(self, wanted: int = 0, wait_s: float = 0, give_up: Callable[[], bool] = bool) -> int:
        """Admit members until there are `wanted` or `wait_s` has passed. Return how many there are."""
        until_s = time.monotonic() + wait_s
        while True:
            if self._between_rounds:
                self._kv.broadcast_object(None)
            self._kv.next_step()
            self._between_rounds = True
            if self.members >= wanted or time.monotonic() >= until_s or give_up():
                return self.members
            time.sleep(_ADMIT_S)

    def announce(
        self, round: int | None, version: int = 0, optimizer: tuple[str, dict[str, Any]] = AVERAGING
    ) -> None:
        """After `admit`: begin a round with the local model, which is broadcast if `version` is new."""
        broadcast, timed = self._held != version, self._round_timeout_s is not None
        self._kv.broadcast_object(tuple(Announcement(round, optimizer, broadcast, self._top, timed)))
        self._between_rounds = False
        if broadcast:
            self.shared.broadcast()
            self._held = version

    def collect(self) -> RoundReport | None:
        """Wait for the members' reports, and return their total. None if there are none."""
        self._kv.barrier(drop_after=self._round_timeout_s)
        total = RoundReport.total(self._kv.all_gather_object(None))
        for text in total.left_out if total else ():
            logger.warning("this round leaves out the update of %s", text)
        return total

    def average(self) -> float:
        """If `collect` found samples: apply the members' changes to the local model. Return their weight."""
        if not self._top:
            self._held = None
        return self.shared.pushpull(weight=0)

    def finish(self, version: int = 0) -> None:
        """Hand out the last model, and tell the members that training is over."""
        self.admit()
        self.announce(None, version)
        self._kv.barrier(drop_after=self._round_timeout_s)

    def __enter__(self) -> "Downlink":
        return self

    def __exit__(self, *cause: Any) -> None:
        server, self._server = self._server, None
        if server is not None:
            # The server ends with its job, once it has told those who were still waiting to enter.
            server.await_end_at_exit(self._access.heartbeat_timeout_s + SHUTDOWN_GRACE_S)
            self._kv.__exit__(*cause)
