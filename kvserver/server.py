"""The server process: serves one shard on a data port and, on server 0, also runs the coordinator.

Server 0's shard joins the coordinator over a control connection, like every other shard.
"""

import gc
import logging
import os
import signal
import time
from collections.abc import Callable

from kvserver.coordinator_thread import CoordinatorThread
from kvserver.core.shard.shard import Shard
from kvserver.environment import allow_open_files
from kvserver.errors import AuthError, KVStoreError, ProtocolError, ServerLost, Timeout
from kvserver.limits import FIRST_CLIENT, FIRST_SHARD, PROBE_S, SHUTDOWN_GRACE_S, TICK_S, TIMER_S
from kvserver.observe import logs
from kvserver.observe.memory import container_id, free_bytes, resident_bytes, spare_bytes
from kvserver.observe.timeline import Timeline
from kvserver.observe.tracers import FIRST_SERVER, ShardTracer
from kvserver.settings import Settings
from kvserver.transport.address import DEFAULT_PORT, LOOPBACK, Address, host_id, process_label
from kvserver.transport.auth import CurveKeys, Tickets
from kvserver.transport.client_port import ClientPort
from kvserver.transport.dialer import Dialer
from kvserver.transport.event_loop import EventLoop
from kvserver.transport.malloc_tuning import return_freed_memory
from kvserver.transport.reachability import find
from kvserver.transport.scheduling import wait_for_a_free_core
from kvserver.transport.server_port import ServerPort
from kvserver.updates import TorchUpdates, load_updater
from kvserver.wire import control
from kvserver.wire.control import Control, Fail
from kvserver.wire.data import Batch
from kvserver.wire.keys import Free
from kvserver.wire.replicas import Placement, Route, Unreachable

logger = logging.getLogger("kvserver")

# The memory of deleted keys goes back to the system after this long, unless new keys have taken it.
_TRIM_AFTER_S = 5.0

# The open files that a server needs, and the extra ones for each peer.
_SERVER_FILES = 100
_PEER_FILES = 4


class Server:
    def __init__(self, settings: Settings) -> None:
        """Bind every port. A joining server first waits for its coordinator to appear."""
        self._settings = settings
        # Slices are too small to share among threads, and the cores may be a worker's.
        own_bytes = settings.memory_bytes_max and settings.memory_bytes_max // settings.shard_of.shards
        self._updates = updates = TorchUpdates(1, lambda: spare_bytes(own_bytes))
        if settings.updater:
            updates.updaters[()] = load_updater(settings.updater)
        self._shard = Shard(updates)
        self._upstream: ClientPort | None = None
        """The connections to the primaries of this shard's replicas."""
        self._routes: tuple[Route, ...] = ()
        self._coordination: CoordinatorThread | None = None
        self._error: KVStoreError | None = None
        self._shutting_down = False
        self._asked_to_stop = False
        self._will_trim = False
        self._outlasts_sigterm = settings.outlasts_sigterm
        self._number: int | None = None
        self._other_shards = control.Probe()
        self._timeline = Timeline.if_wanted()
        self._loop = EventLoop(self._act)
        try:
            self._open(settings)
            self._observe(settings)
        except BaseException:
            self._loop.close()
            raise

    def _open(self, settings: Settings) -> None:
        self._port = ServerPort(self._loop, self._receive, self._fault, self._shard.link_to)
        self._allow_peers(settings.elasticity.workers_min if settings.elasticity else settings.workers or 1)
        keys, tickets = CurveKeys.derive(settings.token), Tickets()

        if settings.join is None:
            bind = self._permitted(settings.bind or Address(LOOPBACK, DEFAULT_PORT))
            self._coordination = CoordinatorThread(
                bind, keys, settings, self._loop.wake, self._port.is_connected
            )
            self._loop.callback(self._coordination.close)
            self.address = self._coordination.address
            coordinator = self.address.reachable()
            self._dial(coordinator, keys)
            encrypted = settings.encrypt is not False
            data = self._port.listen(Address(bind.host, settings.data_port), tickets, encrypted)
            host = data.host
        else:
            chosen = settings.bind and self._permitted(settings.bind)
            coordinator, interface = find(settings.join, settings.timeout_s, time.monotonic())
            bind = chosen or self._permitted(Address(interface, settings.data_port))
            self._dial(coordinator, keys)
            self.address = data = self._port.listen(bind, tickets, self._await_job_settings().encrypted)
            # If bound to every interface, advertise the one that leads to the coordinator.
            host = interface if data.is_wildcard and not coordinator.is_loopback else data.host
        self.coordinator, self.data_address = coordinator, data
        advertise = settings.advertise or Address(host, 0)
        self._hello = control.JoinServer(
            host=host_id(),
            label=process_label(),
            address=str(Address(advertise.host, advertise.port or data.port)),
            secret=tickets.secret,
            coordinates=settings.shard_of.coordinates or settings.join is None,
            mailbox=self._port.mailbox,
            updater=settings.updater,
            memory_bytes_max=settings.memory_bytes_max,
            free_bytes=free_bytes(),
            container=container_id(),
            group=settings.shard_of.group,
            shard=settings.shard_of.shard,
            shards=settings.shard_of.shards,
        )

    def _allow_peers(self, workers: int) -> None:
        peers = workers + self._settings.servers
        allow_open_files(_SERVER_FILES + _PEER_FILES * peers, f"serving {workers:,} workers")

    def _observe(self, settings: Settings) -> None:
        logs.add_identity(self._identity)
        self._loop.callback(logs.remove_identity, self._identity)
        if (timeline := self._timeline) is not None:
            self._shard.observer = ShardTracer(timeline)
            self._loop.callback(timeline.close)
            self._control.send(timeline.ask_clock())
            self._loop.every(PROBE_S, lambda _: self._control.send(timeline.ask_clock()))
        if settings.metrics is not None:
            from kvserver.observe.metrics import Metrics

            metrics, coordination = Metrics(settings.metrics), self._coordination
            self._loop.callback(metrics.close)
            logger.info("metrics at http://%s/metrics", metrics.address)

            def update(_: float) -> None:
                own, others = self._shard.report(), self._other_shards
                sent_bytes = own.sent_bytes + others.sent_bytes
                received_bytes = own.received_bytes + others.received_bytes
                metrics.update(sent_bytes, received_bytes, coordination.status if coordination else None)

            update(0)
            self._loop.every(PROBE_S, update)

    def _identity(self) -> tuple[str, int | None]:
        return "server", self._number

    def _dial(self, coordinator: Address, keys: CurveKeys) -> None:
        patience_s, encrypt = self._settings.heartbeat_timeout_s, bool(self._settings.encrypt)
        self._control = Dialer(
            self._loop, coordinator, keys, patience_s, self._receive_control, self._shut_down, encrypt, self
        )

    def can_rejoin(self) -> bool:
        return self._shard.backup.can_rejoin

    def rejoin(self) -> list[Control]:
        self._port.set_clients(())
        return self._shard.rejoin()

    def _await_job_settings(self) -> control.JobSettings:
        late = Timeout(f"the coordinator at {self._control.address} accepts connections, but does not answer")
        timer = self._loop.events.call_later(self._settings.timeout_s, self._shut_down, late)
        self._loop.run(until=lambda: self._control.job_settings is not None)
        timer.cancel()
        if self._control.job_settings is None:
            assert self._error is not None
            raise self._error
        return self._control.job_settings

    def run(
        self,
        ready: Callable[[], None],
        startup_failure: Callable[[], str],
        restart_writer: Callable[[str, bool], str],
    ) -> None:
        """Serve until the job has ended. Raises the error that ended it, if it failed.

        `restart_writer` is polled and, until the job begins, `startup_failure`. A reason from either ends it.
        """
        gc.freeze()  # Or a full collection would stall a round, to look through all imported modules.
        with self._loop:
            for number in (signal.SIGINT, signal.SIGTERM):
                self._loop.on_signal(number, self._signalled)
            if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under `nohup`.
                self._loop.on_signal(signal.SIGHUP, self._signalled)
            self._loop.every(TICK_S, lambda _: self._check(startup_failure, restart_writer))
            if self._coordination:
                self._coordination.start(self._hello.address)
            ready()
            self._join()
            self._loop.run()
        if self._error is not None:
            raise self._error

    def _join(self) -> None:
        job, has_replicas = self._control.job_settings, self._settings.replicas > 1
        # A running job would wait for the import, which takes seconds. One with replicas may be running.
        if has_replicas or (job and (job.running or job.restart_wait_s)):
            self._updates.prepare()
        self._control.send(self._hello)

    def _signalled(self, number: signal.Signals) -> None:
        if number is not signal.SIGINT and self._outlasts_sigterm and self._number is not None:
            self._outlasts_sigterm = False
            logger.warning("got SIGTERM; still serving so that workers can save. A second SIGTERM stops it.")
        elif number is not signal.SIGINT and self._may_hand_over():
            self._asked_to_stop = True
            logger.info("got %s; handing over its keys. A second signal stops it at once.", number.name)
            self._shard.tell_coordinator(control.Leave())
            self._loop.wake()
        elif self._is_persistent() and not self._asked_to_stop:
            self._asked_to_stop = True
            logger.info("got %s; stopping, after a last snapshot if there is a data directory", number.name)
            self._shard.tell_coordinator(control.Stop())
            self._loop.wake()
        else:
            self._give_up(f"was stopped by {number.name}", ends_job=number is signal.SIGINT)

    def _may_hand_over(self) -> bool:
        """The coordinator goes with server 0, and only a job with replicas outlives that."""
        settings = self._settings
        stays = self._coordination is not None and settings.replicas == 1
        return self._number is not None and not (stays or self._asked_to_stop or settings.outlasts_sigterm)

    def _is_persistent(self) -> bool:
        return self._number is not None and self._shard.segments.job.persistent

    def _permitted(self, address: Address) -> Address:
        try:
            resolved = address.resolve()
        except OSError as error:
            raise KVStoreError(f"cannot listen on {address}: {error.strerror or error}") from None
        if not resolved.is_loopback and not self._settings.token:
            raise AuthError(
                f"{address} can be reached from other machines, so the job needs a secret. Set KV_TOKEN for "
                "every process, or pass --token-file. To make one: python -c 'import secrets; "
                "print(secrets.token_hex())'"
            )
        return resolved

    def _act(self) -> None:
        try:
            self._port.send(self._shard.drain(time.monotonic()))
        except MemoryError as error:
            self._give_up(f"ran out of memory: {error}")
        if self._upstream:
            self._upstream.send(self._shard.drain_to_primaries(time.monotonic()))
        if not self._loop.has_timer and self._shard.waits_on_time:
            self._loop.wake_after(TIMER_S)
        for message in self._shard.drain_control():
            self._control.send(message)
        if self._coordination and self._coordination.crash:
            raise self._coordination.crash
        if self._shutting_down and (not self._coordination or self._coordination.over):
            self._loop.stop()

    def _receive(self, rank: int, batch: Batch, owned: bool) -> None:
        self._shard.receive(rank, batch, time.monotonic(), owned)

    def _fault(self, peer: int, error: KVStoreError) -> None:
        if isinstance(error, ProtocolError):
            logger.warning("%s", error)
        if peer >= FIRST_CLIENT:
            self._shard.clients.remove(peer)  # Or it would acknowledge what it has not stored.
            self._control.send(control.Left(peer, Fail.of(error).text))
        elif isinstance(error, ServerLost):
            self._shard.tell_coordinator(Unreachable(peer, Fail.of(error).text))
        else:
            self._shard.tell_coordinator(Fail.of(error))

    def _receive_control(self, message: Control) -> None:
        match message:
            case control.Clock() if self._timeline is not None:
                if self._timeline.set_clock(message):
                    self._control.send(self._timeline.ask_clock())
            case control.Pending(missing):
                logger.warning("waiting for %s", missing)
            case control.Stop() | Fail():
                self._shut_down(message.error() if isinstance(message, Fail) else None)
            case _:
                answer = self._shard.receive_control(message)
                if isinstance(answer, control.Report):
                    answer = answer._replace(
                        now_s=time.monotonic(), memory_bytes=resident_bytes(), free_bytes=free_bytes()
                    )
                if answer is not None:
                    self._control.send(answer)
                self._follow(message)

    def _follow(self, message: Control) -> None:
        """Bring the ports and the metrics in line with a message that the shard has handled."""
        match message:
            case control.Serve():
                self._begin(message)
            case control.EndJob():
                self._port.end_job()
            case control.AdmitClient(number) | control.Left(number) if number >= FIRST_CLIENT:
                self._port.set_clients(self._shard.clients.keys())
            case control.Left(rank) if rank not in self._shard.links:
                self._port.ignore(rank)
            case Placement():
                self._reroute(message.routes)
            case control.Probe():
                self._other_shards = message
            case Free() if not self._will_trim:
                self._will_trim = True
                self._loop.events.call_later(_TRIM_AFTER_S, self._trim)

    def _trim(self) -> None:
        self._will_trim = False
        return_freed_memory()

    def _begin(self, job: control.Serve) -> None:
        assert self._control.job_settings is not None
        is_first, self._number = self._number is None, job.server
        wait_for_a_free_core(len(job.near) < job.workers)
        try:
            self._allow_peers(job.workers)
        except KVStoreError as error:
            self._give_up(f"cannot begin: {error}")
        # In an elastic job, a frozen worker's connection is still open when its replacement connects.
        workers = max(self._control.job_settings.workers_max, job.workers) * (2 if job.elastic else 1)
        self._port.begin_job(job.job, workers, job.elastic)
        if self._timeline is not None and is_first:
            name = f"server {job.server} ({process_label()})"
            self._timeline.begin(FIRST_SERVER + job.number, name)

    def _open_upstream(self, job: control.Serve) -> ClientPort:
        def receive(server: int, batch: Batch, _owned: bool) -> None:
            try:
                self._shard.receive_changes(server, batch, time.monotonic())
            except MemoryError as error:
                self._give_up(f"ran out of memory: {error}")

        self._upstream = ClientPort(self._loop, receive, self._fault, self._shard.roles.follower.links.get)
        who = f"server {job.server} ({process_label()})"
        self._upstream.open(FIRST_SHARD + job.number, 0, who, self._control)
        return self._upstream

    def _reroute(self, routes: tuple[Route, ...]) -> None:
        """A shard connects only to those whose segments it has replicas of."""
        if routes:
            gone = {one.number for one in self._routes} - {one.number for one in routes}
            self._port.set_shards(len(routes), gone)
            self._routes = routes
        job, primaries = self._shard.segments.job, self._shard.roles.follower.links
        if self._upstream or primaries:
            port = self._upstream or self._open_upstream(job)
            port.route([route for route in self._routes if route.number in primaries])

    def _shut_down(self, error: KVStoreError | None) -> None:
        if not self._shutting_down:
            self._shutting_down, self._error = True, error
            self._loop.wake()

    def _give_up(self, how: str, *, ends_job: bool = False) -> None:
        error = ServerLost(f"the server at {self.address} ({process_label()}) {how}")
        if self._coordination and (ends_job or not self.can_rejoin()):
            self._coordination.abort(error, ends_job=ends_job)
            self._shut_down(error)  # The coordinator may not have heard of this shard yet.
        else:
            self._shard.tell_coordinator(Fail.of(error))
            if self.can_rejoin():  # The coordinator may be away, and not answer.
                self._loop.events.call_later(SHUTDOWN_GRACE_S, self._shut_down, error)
        self._loop.wake()

    def _check(self, startup_failure: Callable[[], str], restart_writer: Callable[[str, bool], str]) -> None:
        disk = self._coordination.disk if self._coordination and not self._shutting_down else None
        if disk and (reason := restart_writer(disk.lost_writer, disk.has_opened)):
            self._give_up(reason)
        if self._number is not None:
            return  # Once the job has begun, the coordinator detects lost processes.
        if self._settings.parent not in (None, os.getppid()):
            self._give_up("lost the worker that started it, before the job had begun")
        elif reason := startup_failure():
            self._give_up(reason)
