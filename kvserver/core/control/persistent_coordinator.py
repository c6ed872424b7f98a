"""The coordinator of servers that outlive their jobs. It runs one job after another on the same keys.

Clients are served once all servers have joined and the newest snapshot is loaded. Only a lost server, a
failed snapshot process or a request to stop ends the servers.
"""

import itertools
import logging
import math
from typing import Any

from kvserver.core.control.clients import Client
from kvserver.core.control.coordinator import Coordinator, Phase
from kvserver.core.control.membership import AnyMember, Elasticity, Peer
from kvserver.core.control.start_messages import StartMessages
from kvserver.errors import KVStoreError, Mismatch, ServerLost
from kvserver.limits import WORKERS_MAX
from kvserver.wire import control
from kvserver.wire.control import ClosedRange, Control, Fail, JoinServer, JoinWorker, Role

_STOPPED = Fail.of(ServerLost("the servers were told to stop"))


class PersistentCoordinator(Coordinator):
    def __init__(
        self, workers: int | None, servers: int, elasticity: Elasticity | None, snapshot_every_s: float | None
    ) -> None:
        """Without `workers`, a job's first worker gives its size. Without a time, there are no snapshots."""
        super().__init__(workers or 1, servers, elasticity=elasticity)
        self._sized = workers is not None
        self._jobs = itertools.count(1)
        self._queued: dict[Peer, JoinWorker] = {}
        self._closed_rounds: dict[Peer, tuple[ClosedRange, ...]] = {}
        self._snapshot_every_s = snapshot_every_s
        self._snapshot_due_s = math.inf
        self._snapshot_request: tuple[Peer, int] | None = None
        self._loaded = snapshot_every_s is None
        self._closing = False
        """It takes no more jobs or clients, and stops after a last snapshot."""
        self._last_snapshot_begun = False
        self._exiting = False

    @property
    def waiting_for(self) -> str:
        if self.phase is not Phase.FORMING or self.members.workers:
            return super().waiting_for
        if absent := self.members.servers_absent:
            return f"{absent} of {self.members.servers_wanted} servers to join"
        return "" if self._loaded else "the snapshot to be loaded"

    def status(self) -> dict[str, Any]:
        idle = self.phase is Phase.FORMING and not self.members.workers and not self.waiting_for
        return super().status() | ({"state": "idle"} if idle else {})

    def receive(self, peer: Peer, message: Control) -> None:
        if peer in self._queued and isinstance(message, Fail):
            del self._queued[peer]
            self._send(peer, message)
        else:
            super().receive(peer, message)

    def disconnected(self, peer: Peer, how: str = "died or lost its connection") -> None:
        self._queued.pop(peer, None)
        super().disconnected(peer, how)

    def tick(self, elapsed_s: float) -> None:
        super().tick(elapsed_s)
        self._outbox += [(peer, control.Ping()) for peer in self._queued]
        changed = self._store and (self._store.changed or self.phase is Phase.RUNNING)
        if changed and self._snapshot_request and self._now_s >= self._snapshot_due_s:
            self._begin_snapshot(final=False)

    def abort(self, error: KVStoreError) -> None:
        if self._exiting:
            return
        self._exiting = True
        self.fail(error)
        self.failure = Fail.of(error)
        if self.phase is Phase.CLEANING_UP:
            self._stop_servers()
            self._wind_down()

    # One job after another

    def _admit(self, peer: Peer, hello: JoinWorker | JoinServer) -> None:
        awaited = "" if self._closing or self._exiting else self._before_next_job()
        if (
            isinstance(hello, JoinWorker)
            and hello.role is Role.WORKER
            and awaited
            and len(self._queued) < WORKERS_MAX
        ):
            self._queued[peer] = hello
            self._send(peer, control.Pending(awaited))
            return
        super()._admit(peer, hello)
        if self._store is None and not self.members.servers_absent and not self._exiting:
            self.members.number_servers()
            self._go_idle(())

    def _before_next_job(self) -> str:
        if self._store is None or not self._loaded:
            return self.waiting_for
        leaving = not self.members.elasticity and not all(one.present for one in self.members.workers)
        ending = self.phase in (Phase.ENDING, Phase.CLEANING_UP) or (self.phase is Phase.RUNNING and leaving)
        return "the previous job to end" if ending else ""

    def _check_open(self, hello: JoinWorker | JoinServer) -> None:
        role = hello.role if isinstance(hello, JoinWorker) else None
        if self._exiting or (self._closing and role is not Role.SNAPSHOTS):
            raise (self.failure or _STOPPED).error()
        if isinstance(hello, JoinServer) and hello.relays and self.phase is not Phase.STARTING:
            raise ServerLost("the job that this relay was started for has ended")
        if role is Role.WORKER and (awaited := self._before_next_job()):
            raise KVStoreError(f"{WORKERS_MAX:,} workers are already waiting for {awaited}")
        if role is Role.WORKER and self.phase is not Phase.FORMING and not self.members.elasticity:
            raise KVStoreError("these servers are running another job, and take one at a time")
        if isinstance(hello, JoinWorker) and role is Role.WORKER and not self._sized:
            if hello.expected_workers is None:
                raise Mismatch(
                    "these servers take jobs of any size, so a worker must say how many workers its job has. "
                    "Start it with torchrun, set KV_WORKERS, or pass num_workers= to create."
                )
            if not self.members.workers:
                self.members.workers_wanted = self.members.workers_min = min(
                    hello.expected_workers, WORKERS_MAX
                )

    def _describe_job(self) -> StartMessages:
        return StartMessages(self.members, next(self._jobs), persistent=True)

    def _wind_down(self) -> None:
        # The last pushes of a job may still be in its relays. `_all_idle` follows when they have arrived.
        if not (self.phase is Phase.RUNNING and self.members.relays):
            super()._wind_down()

    def _all_idle(self) -> None:
        if self.members.present_workers:
            super()._all_idle()
        else:
            self._stop_servers()

    def _stop_servers(self) -> None:
        if self._exiting:
            self._turn_away_queued(self.failure or _STOPPED)
            super()._stop_servers()
            return
        self.phase, self._due_s = Phase.CLEANING_UP, math.inf
        self._tell(self.members.relays, self.failure or control.Stop())
        for member in list(self.members.present.values()):
            if member not in self.members.servers:
                self._remove(member, None)
        self._closed_rounds = {}
        self._tell_servers(control.EndJob())

    def _finish_job(self) -> None:
        assert self._store is not None
        freed, undo = self._store.catalog.end_job(itertools.chain(*self._closed_rounds.values()))
        self._store.changed = True
        if self.failure and not self._closing:
            self._log(logging.WARNING, f"a job failed, and its closed rounds are kept: {self.failure.text}")
        self._form(self.members.for_next_job())
        self._free(tuple(freed))
        self._go_idle(tuple(undo))

    def _go_idle(self, undo: tuple[ClosedRange, ...]) -> None:
        self._start_messages = self._describe_job()
        self._open_store()
        for server, serve in self._start_messages.for_servers():
            self._send(server.peer, serve._replace(undo=undo))
        self._carry_on()

    def _carry_on(self) -> None:
        """Do whatever was waiting for the servers to be without a job, or for the snapshot's process."""
        if not self._loaded:
            self._clients.let_in(Role.SNAPSHOTS)
        elif not self._closing:
            self._clients.let_in(Role.CLIENT, Role.READER)
            queued, self._queued = self._queued, {}
            for peer, hello in queued.items():
                self._admit(peer, hello)
        elif self.phase is Phase.FORMING and self._snapshot_every_s is None:
            self._exit()
        elif self.phase is Phase.FORMING and self._snapshot_request:
            self._begin_snapshot(final=True)

    # Servers

    def _receive_from(self, member: AnyMember, message: Control) -> None:
        if self._store is None or self._exiting or member not in self.members.servers:
            super()._receive_from(member, message)
            return
        match message:
            case control.Stop():
                self._close()
            case control.ClosedRounds(ranges) if self.phase is Phase.CLEANING_UP:
                self._closed_rounds[member.peer] = ranges
                if len(self._closed_rounds) == len(self.members.servers):
                    self._finish_job()
            case Fail(ServerLost.__name__):
                self.abort(message.error())
            case Fail() if self.phase is Phase.FORMING:
                pass  # About a worker of the last job.
            case _:
                super()._receive_from(member, message)

    def _remove(self, member: AnyMember, error: KVStoreError | None) -> None:
        if self._store and error and member in self.members.servers:
            self.abort(error)
        super()._remove(member, error)

    def _close(self) -> None:
        if self._closing:
            return
        self._closing = True
        self._turn_away_queued(_STOPPED)
        for client in list(self._clients.present.values()):
            if client.hello.role is not Role.SNAPSHOTS:
                self._clients.remove(client, _STOPPED)
        # A job whose workers have all left is finishing by itself, and may have pushes in its relays.
        if self.members.present_workers:
            self.fail(_STOPPED.error())
        else:
            self._carry_on()

    def _turn_away_queued(self, failure: Fail) -> None:
        while self._queued:
            self._send(self._queued.popitem()[0], failure)

    def _exit(self) -> None:
        self._exiting = True
        self._stop_servers()
        self._wind_down()

    # Snapshots

    def _receive_from_client(self, client: Client, message: Control) -> None:
        if client.hello.role is not Role.SNAPSHOTS or self._store is None or self._snapshot_every_s is None:
            super()._receive_from_client(client, message)
        elif isinstance(message, control.AwaitSnapshot):
            if not self._loaded:
                self._store.changed, self._snapshot_due_s = False, self._now_s + self._snapshot_every_s
            self._store.changed |= message.last_failed
            self._loaded, self._snapshot_request = True, (client.peer, message.id)
            self._carry_on()
        elif isinstance(message, Fail):
            self.abort(message.error())
        elif isinstance(message, control.Leave) and self._last_snapshot_begun:
            self._exit()
        else:
            super()._receive_from_client(client, message)

    def _client_removed(self, client: Client) -> None:
        super()._client_removed(client)
        if client.hello.role is Role.SNAPSHOTS:
            self.abort(ServerLost(f"the process that writes the snapshots ({client.hello.label}) was lost"))

    def _begin_snapshot(self, final: bool) -> None:
        assert self._store is not None
        assert self._snapshot_request is not None
        (peer, id), self._snapshot_request = self._snapshot_request, None
        self._store.changed, self._snapshot_due_s = False, self._now_s + (self._snapshot_every_s or 0)
        self._last_snapshot_begun = final
        self._send(peer, control.SnapshotDue(id, final))
