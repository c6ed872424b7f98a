"""A worker of a job with real servers. One background thread owns its sockets."""

import threading
import time

from kvserver.errors import KVStoreError, ProtocolError, ServerLost, WorkerLost
from kvserver.limits import FAREWELL_S, PROBE_S
from kvserver.transport.address import Address
from kvserver.transport.auth import CurveKeys
from kvserver.transport.control import Dialer
from kvserver.transport.data import DataPort
from kvserver.transport.loop import Loop
from kvserver.transport.reach import find
from kvserver.wire.control import Control, JoinWorker, Probe, Start
from kvserver.wire.data import Batch
from kvstore.engine.base import Engine, logger

# A data connection may need to retransmit for a while on a crowded link without being dead.
_DATA_PATIENCE_S_MIN = 30.0


class RemoteEngine(Engine):
    def __init__(self, hello: JoinWorker, timeout_s: float, address: Address, token: str) -> None:
        """Return when the whole job has come together."""
        super().__init__(hello, timeout_s)
        began_s = time.monotonic()
        self._coordinator = find(address, timeout_s).coordinator
        self._routes: list[Address] = []
        self._connected: set[int] = set()
        self._loop = Loop(self._act)
        self._port = DataPort(self._loop, self._receive, self._refuse)
        keys, heartbeat_s = CurveKeys.derive(token), hello.heartbeat_timeout_s
        self._control = Dialer(
            self._loop, self._coordinator, keys, heartbeat_s, self._receive_control, self._lose
        )
        self._loop.every(PROBE_S, self._tick)
        self._thread = threading.Thread(target=self._serve, name="kvstore", daemon=True)
        self._thread.start()
        self._kick()
        try:
            self.wait(self.worker.joining, began_s=began_s)
        except BaseException as error:
            self.abort(error)
            self._shut_down()
            raise

    def _kick(self) -> None:
        self._loop.wake()

    def _disconnect(self) -> None:
        # A worker that leaves in good order must be heard, or the others would take it for dead.
        self._thread.join(FAREWELL_S if self.worker.error else self.hello.heartbeat_timeout_s)
        self._lose(None)
        self._kick()
        self._thread.join(FAREWELL_S)

    # The rest runs on the background thread.

    def _serve(self) -> None:
        try:
            self._loop.run()
        except Exception as error:
            logger.exception("the store's background thread failed")
            self.abort(error)
            for message in self.worker.drain_control():
                self._control.send(message)
            self._lose(WorkerLost(f"this worker's background thread failed with {error!r}"))
        finally:
            self._port.close()
            self._control.close()

    def _act(self) -> None:
        with self._lock:
            batches = self.worker.drain(time.monotonic())
            messages = self.worker.drain_control()
            callbacks = self._collect()
            dismissed = self.worker.dismissed
        for server, batch in batches:
            self._port.send(server, batch)
        for message in messages:
            self._control.send(message)
        self._run(callbacks)
        if dismissed:
            self._loop.stop()

    def _tick(self, _: float) -> None:
        with self._lock:
            self._expire_callbacks()

    def _receive(self, server: int, batch: Batch) -> None:
        with self._lock:
            self.worker.receive(server, batch, time.monotonic())

    def _refuse(self, server: int, error: ProtocolError) -> None:
        self._fail(ProtocolError(f"server {server} sent a message that is not valid: {error}"))

    def _receive_control(self, message: Control) -> None:
        with self._lock:
            if isinstance(message, Probe):
                self._answer_probe()
            else:
                self.worker.receive_control(message)
        if isinstance(message, Start):
            self._connect(message)

    def _connect(self, start: Start) -> None:
        for server, route in enumerate(start.routes):
            address = Address.parse(route.address)
            try:
                host = self._coordinator.host if address.is_wildcard else address.resolve().host
            except OSError as error:
                self._fail(ServerLost(f"rank {start.rank} cannot find server {server} at {address}: {error}"))
                return
            self._routes.append(Address(host, address.port))
        routes = [(address, route.ticket) for address, route in zip(self._routes, start.routes, strict=True)]
        patience_s = max(self.hello.heartbeat_timeout_s, _DATA_PATIENCE_S_MIN)
        self._port.connect(start.rank, routes, patience_s, self._connection_changed)

    def _connection_changed(self, server: int, up: bool) -> None:
        if up:
            self._connected.add(server)
            return
        text = f"rank {self.worker.rank} lost its connection to server {server} at {self._routes[server]}"
        if server not in self._connected:
            text = (
                f"rank {self.worker.rank} cannot connect to server {server} at {self._routes[server]}. "
                "Open that port (--data-port fixes it), or give the server's public address with --advertise."
            )
        with self._lock:
            self.worker.suspect(ServerLost(text))

    def _lose(self, error: KVStoreError | None) -> None:
        with self._lock:
            self.worker.dismiss(error)
            callbacks = self._collect()
        self._run(callbacks)
