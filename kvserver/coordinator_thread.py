"""Runs the coordinator on its own thread, so that barriers and new keys never wait for gradient summing."""

import gc
import json
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from kvserver.core.control.coordinator import Coordinator
from kvserver.core.control.phases import JobPhase, StorePhase
from kvserver.errors import KVStoreError
from kvserver.fence_file import FenceFile
from kvserver.limits import PAUSE_WAIT_S, PROBE_S, SHARDS_MAX, SHUTDOWN_GRACE_S, START_LOG_S, TICK_S
from kvserver.observe.timeline import JobClock
from kvserver.settings import Settings
from kvserver.transport.address import Address
from kvserver.transport.auth import CurveKeys
from kvserver.transport.event_loop import EventLoop
from kvserver.transport.listener import Listener
from kvserver.transport.reachability import DataPortProbe
from kvserver.wire.control import AskClock, Control, JobSettings, JoinServer, Pending

# How many workers may be connecting at once, if jobs can have any size. Further ones dial again.
_UNSIZED_WORKERS = 256


class CoordinatorThread:
    def __init__(
        self,
        address: Address,
        keys: CurveKeys,
        settings: Settings,
        ended: Callable[[], None],
        is_connected: Callable[[int], bool],
    ) -> None:
        """Bind the port. `ended` is called, from any thread, once `over` is true or `crash` is set.

        `is_connected` says whether a sender has a connection to this server's data port.
        """
        self.crash: BaseException | None = None
        self._ended, self._is_connected = ended, is_connected
        self._port_probes: dict[bytes, DataPortProbe] = {}
        self._journal = settings.journal
        self._clock = JobClock()
        self._loop = EventLoop(self._act)
        self._thread = threading.Thread(target=self._run, name="kvserver-coordinator", daemon=True)
        peers = (settings.workers or _UNSIZED_WORKERS) + settings.servers
        restart_wait_s = settings.restart_wait_s * (settings.replicas > 1)
        job_settings = JobSettings(
            settings.encrypt is not False, settings.workers or 0, False, os.urandom(8), restart_wait_s
        )._replace(pause_wait_s=PAUSE_WAIT_S * settings.persistent)
        try:
            self._listener = Listener(
                self._loop, address, keys, self._receive, self._may_be_alive, job_settings, peers
            )
        except BaseException:
            self._loop.close()
            raise
        self.address = self._listener.address
        self._fence_file = FenceFile(self.address, keys.server_public) if settings.replicas > 1 else None
        self._core = Coordinator(
            settings.workers,
            settings.servers,
            elasticity=settings.elasticity,
            persistent=settings.persistent,
            snapshot_every_s=None if settings.data_dir is None else settings.snapshot_every_s,
            replicas=settings.replicas,
            began_ns=time.time_ns(),
            fence=self._fence_file.fence if self._fence_file else None,
        )
        self.disk = self._core.disk
        self.status: dict[str, Any] = self._core.status()
        """Refreshed periodically, but only if metrics are served."""
        self._loop.every(TICK_S, self._core.tick)
        if settings.metrics is not None:
            self._loop.every(PROBE_S, self._note_status)
        self._waited_s, self._announce_s = 0.0, START_LOG_S
        # Under a launcher, and with embedded servers, the workers' messages are in the same output.
        if settings.journal is None and settings.parent is None:
            self._loop.every(PROBE_S, self._announce_wait)

    @property
    def over(self) -> bool:
        return self._core.phase is StorePhase.OVER

    def start(self, data_address: str) -> None:
        self._listener.job_settings = self._listener.job_settings._replace(data_address=data_address)
        self._thread.start()

    def abort(self, error: KVStoreError, *, ends_job: bool) -> None:
        self._loop.events.call_soon_threadsafe(self._core.abort if ends_job else self._core.step_down, error)
        self._loop.wake()

    def close(self) -> None:
        if self._thread.is_alive():
            self._loop.events.call_soon_threadsafe(self._loop.stop)
            self._thread.join(SHUTDOWN_GRACE_S)
        if not self._thread.is_alive():
            self._loop.close()

    def _run(self) -> None:
        try:
            self._loop.run()
        except BaseException as error:
            self.crash = error
            self._ended()

    def _act(self) -> None:
        while messages := self._drain():
            for peer, message in messages:
                if not self._listener.send(peer, message):
                    self._core.disconnected(peer)
        self._listener.count_clients(self._core.client_count)
        if self._core.is_open != self._listener.job_settings.running:
            self._listener.job_settings = self._listener.job_settings._replace(running=self._core.is_open)
        # Loading many small keys makes millions of objects, and looking for cycles doubles the time.
        if self.disk:
            (gc.disable if self._core.phase is StorePhase.LOADING else gc.enable)()
        job, failure = self._core.job, self._core.failure
        while job and job.departed_ranks:
            self._record(job.departed_ranks.pop(0))
        if failure is not None or (job and job.phase is JobPhase.OVER):
            self._record(failure and failure.text)
            self._journal = None
        if self.over:
            self._ended()

    def _drain(self) -> list[tuple[bytes, Control]]:
        messages = self._core.drain()
        if self._fence_file:
            self._fence_file.write(self._core.succession.fence)
        return messages

    def _may_be_alive(self, peer: bytes) -> bool:
        """A process that dies loses more than its control connections. If it has not, those may heal."""
        present = self._core.store.members
        if (sender := self._core.sender_number(peer)) is not None:
            return self._is_connected(sender)
        if peer not in present or not isinstance(hello := present[peer].hello, JoinServer):
            return False
        if peer not in self._port_probes:
            self._port_probes = {one: probe for one, probe in self._port_probes.items() if one in present}
            self._port_probes[peer] = DataPortProbe(hello.address, self.address.reachable())
        return self._port_probes[peer].may_be_alive()

    def _record(self, entry: int | str | None) -> None:
        if self._journal is not None:
            os.write(self._journal, json.dumps(entry).encode() + b"\n")

    def _announce_wait(self, elapsed_s: float) -> None:
        """Have the servers log whom the job waits for, ever less often."""
        if not (missing := self._core.waiting_for):
            self._waited_s, self._announce_s = 0.0, START_LOG_S
            return
        self._waited_s += elapsed_s
        if self._waited_s >= self._announce_s:
            self._announce_s = 2 * self._waited_s
            for peer, member in self._core.store.members.items():
                if isinstance(member.hello, JoinServer) and not member.hello.shard:
                    self._listener.send(peer, Pending(missing))

    def _note_status(self, _: float) -> None:
        self.status = self._core.status()

    def _receive(self, peer: bytes, message: Control) -> None:
        if isinstance(message, AskClock):
            self._listener.send(peer, self._clock.read(message))
            return
        self._core.receive(peer, message)
        if isinstance(message, JoinServer) and not message.shard and peer in self._core.store.members:
            self._listener.expect(min(message.shards, SHARDS_MAX) - 1)
