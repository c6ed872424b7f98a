"""The engine of a worker whose servers are other processes. One background thread owns its sockets."""

import logging
import threading
import time

from kvserver.core.names import rank_text
from kvserver.core.worker.host.sums import Outgoing
from kvserver.core.worker.owners import End
from kvserver.core.worker.replies import Reply
from kvserver.deadline import Deadline
from kvserver.environment import switch
from kvserver.errors import KVStoreError, ServerLost, Timeout, WorkerLost
from kvserver.limits import HEARTBEAT_TIMEOUT_S, PROBE_S, SHUTDOWN_GRACE_S, TIMER_S
from kvserver.observe import logs
from kvserver.transport import shared_memory
from kvserver.transport.address import Address
from kvserver.transport.auth import CurveKeys, Tickets
from kvserver.transport.client_port import ClientPort
from kvserver.transport.dialer import Dialer
from kvserver.transport.event_loop import EventLoop
from kvserver.transport.host_port import HostPort
from kvserver.transport.malloc_tuning import expect_large_blocks
from kvserver.transport.packer import packing_wanted
from kvserver.transport.reachability import find
from kvserver.transport.scheduling import wait_for_a_free_core
from kvserver.wire.control import Clock, Control, JoinWorker, Pending, Probe, Role, Start
from kvserver.wire.data import Batch
from kvserver.wire.replicas import Placement
from kvstore.connection.engine import Engine, run_callbacks
from kvstore.connection.gil_switching import switch_interval

logger = logging.getLogger("kvstore")


class RemoteEngine(Engine):
    def __init__(self, hello: JoinWorker, address: Address, token: str, deadline: Deadline) -> None:
        """Join the job, and return once all of its workers and servers have joined."""
        sums_on_host = switch("KV_HOST_SUM") is not False and hello.sums_on_host
        self._tickets = Tickets()
        if shared_memory.enabled() and sums_on_host and hello.role is Role.WORKER:
            hello = hello._replace(mailbox=shared_memory.new_mailbox(), secret=self._tickets.secret)
        super().__init__(hello._replace(sums_on_host=sums_on_host), deadline.timeout_s)
        self._encrypt = bool(switch("KV_ENCRYPT"))
        # Reject invalid values here, rather than on the background thread.
        switch("KV_SHM")
        packing_wanted()
        self._coordinator = find(address, deadline.timeout_s, deadline.began_s, deadline.check).coordinator
        self._deadline = deadline
        self.address = self._coordinator
        self._token = token
        self._replies: list[Reply] = []
        self._used = False
        """Whether a transfer has begun since the last tick."""
        self._loop = EventLoop(self._act)
        self._thread = threading.Thread(target=self._serve, name="kvstore", daemon=True)
        expect_large_blocks()
        logs.add_identity(self._identity)
        try:
            self._thread.start()
            self.wait(self.worker.joining, began_s=deadline.began_s)
        except BaseException as error:
            self.abort(error)
            self.shut_down()
            raise

    def remote_servers(self) -> list[Address]:
        routes = self.worker.start.routes if self.worker.start else ()
        addresses = [Address.parse(route.address) for route in routes if not route.near]
        return [self._coordinator if address.is_wildcard else address for address in addresses]

    def _flush(self) -> None:
        if self.worker.transfers.has_work and not self.worker.disconnected:
            self._used = True
            switch_interval.shorten(self)
        self._loop.wake()

    def _identity(self) -> tuple[str, int | None]:
        if self.worker.is_client:
            return "client", None
        return "worker", self.worker.rank if self.worker.start else self.hello.rank

    def _disconnect(self) -> None:
        logs.remove_identity(self._identity)
        if not (self._thread and self._thread.is_alive()):
            return
        # Give the `Leave` or the error time to reach the coordinator. Otherwise the other workers would only
        # learn that this one died.
        self._thread.join(HEARTBEAT_TIMEOUT_S if self.worker.error else self.hello.heartbeat_timeout_s)
        self._drop_out(None)
        self._flush()
        self._thread.join(SHUTDOWN_GRACE_S)

    # The rest runs on the background thread.

    def _serve(self) -> None:
        wait_for_a_free_core()  # For ZeroMQ's threads too, which start below.
        # Create the sockets on this thread, where Ctrl-C cannot interrupt their setup.
        try:
            self._port = ClientPort(
                self._loop, self._receive, self._report_fault, self.worker.transfers.links.get
            )
            self._host_port = HostPort(self._loop, self._receive_from_host, self.worker.host.hung_up)
            if self.hello.mailbox:
                self._host_port.listen(self.hello.mailbox, self._tickets)
            keys, heartbeat_s = CurveKeys.derive(self._token), self.hello.heartbeat_timeout_s
            self._control = Dialer(
                self._loop,
                self._coordinator,
                keys,
                heartbeat_s,
                self._receive_control,
                self._drop_out,
                self._encrypt,
                self,
            )
        except Exception as error:
            self._drop_out(KVStoreError(f"cannot open this worker's sockets: {error}"))
            self._loop.close()
            return
        self._loop.every(PROBE_S, self._tick)
        self._ask_clock()
        self._flush()
        try:
            self._loop.run()
        except Exception as error:
            logger.exception("the store's background thread failed")
            self.abort(error)
            for message in self.worker.drain_control():
                self._control.send(message)
            self._drop_out(WorkerLost(f"this worker's background thread failed with {error!r}"))
        finally:
            switch_interval.restore(self)
            self._loop.close()

    def _act(self) -> None:
        replies, self._replies, disconnected = self._replies, [], self.worker.disconnected
        batches, messages, callbacks = self._process(replies)
        if batches:
            self._port.send([(peer, batch) for peer, batch in batches if not isinstance(peer, End)])
        if self.worker.host.is_active or self.worker.host.has_work:
            self._act_on_host([(peer, batch) for peer, batch in batches if isinstance(peer, End)])
        for message in messages:
            self._control.send(message)
        run_callbacks(callbacks)
        if not self._loop.has_timer and self.worker.waits_on_time:
            self._loop.wake_after(TIMER_S)
        if disconnected:
            self._loop.stop()

    def _act_on_host(self, batches: list[Outgoing]) -> None:
        self._host_port.send(self.worker.host.drain_connections() + batches)
        with self._copy_lock:  # This worker's own share reads its tensors where they are.
            outgoing = self.worker.sum_on_host(time.monotonic())
        self._host_port.send(outgoing)
        if self.worker.has_sums_to_send:
            self._used = True
            self._loop.act_soon()

    def _tick(self, _: float) -> None:
        with self._lock:
            if self.worker.start is None and isinstance(self._deadline.error, KVStoreError):
                self.worker.fail(self._deadline.error)
            call = next(iter(self._callbacks), None)  # The oldest is the first to be overdue.
            if call is not None and time.monotonic() > self._callbacks[call][0]:
                wait = f"{rank_text(self.worker.rank)}'s wait for {call}"
                self.worker.fail(Timeout(f"{wait} timed out after {self.waits.timeout_s:g} s"))
        used, self._used = self._used, False
        if not used and not self.worker.transfers.under_way:
            switch_interval.restore(self)
        self._ask_clock()

    def _ask_clock(self) -> None:
        if self._observer.timeline is not None:
            self._control.send(self._observer.timeline.ask_clock())

    def _receive(self, server: int, batch: Batch, _owned: bool) -> None:
        self._replies.append(Reply(server, batch, time.monotonic()))

    def _receive_from_host(self, end: End, batch: Batch) -> None:
        if end.serves:
            self.worker.host.receive(end, batch, time.monotonic())
        else:
            self._replies.append(Reply(end, batch, time.monotonic()))

    def _report_fault(self, server: int, error: KVStoreError) -> None:
        with self._lock:
            if isinstance(error, ServerLost):
                self.worker.report_unreachable(server, error)
            else:
                self.worker.report_error(error)

    def can_rejoin(self) -> bool:
        return self.worker.can_rejoin

    def rejoin(self) -> list[Control]:
        with self._lock:
            return self.worker.rejoin()

    def _receive_control(self, message: Control) -> None:
        if isinstance(message, Clock) and self._observer.timeline is not None:
            if self._observer.timeline.set_clock(message):
                self._ask_clock()
            return
        with self._lock:
            if isinstance(message, Probe):
                self.worker.report(
                    *self.waits.status(), lambda report: self._observer.complete(report, self.step)
                )
            else:
                self.worker.receive_control(message)
            if isinstance(message, Start):
                self._observer.begin(self.hello.label)
        if isinstance(message, Pending) and self.worker.start:
            logger.warning(
                "rank %d waits, for up to %g s, for %s", self.worker.rank, self.waits.timeout_s, message.text
            )
        if isinstance(message, Start):
            self._host_port.own = message.rank
            self._port.open(message.rank, message.job, rank_text(message.rank), self._control)
        if isinstance(message, Start | Placement) and message.routes:
            self._port.route(message.routes)

    def _drop_out(self, error: KVStoreError | None) -> None:
        with self._lock:
            self.worker.disconnect(error)
            callbacks = self._collect()
        run_callbacks(callbacks)
