"""The coordinator of a job whose servers can come and go while it runs.

It decides when the job goes on without a server. `ServerChanges` works out what follows from that.
"""

import functools
import logging
from typing import Any, cast

from kvserver.core.control.clients import Client
from kvserver.core.control.coordinator import Coordinator, Phase
from kvserver.core.control.cut_links import CutLinks
from kvserver.core.control.membership import AnyMember, Membership, Peer
from kvserver.core.control.server_changes import ServerChanges, Shard
from kvserver.errors import KVStoreError, Mismatch, ServerLost
from kvserver.wire.control import Control, Fail, JoinServer, JoinWorker, Leave
from kvserver.wire.replicas import Booked, CanResend, Frozen, NoRoom, ReplicaComplete, Unreachable


class MovingCoordinator(Coordinator):
    def _form(self, members: Membership) -> None:
        super()._form(members)
        self._cut_links = CutLinks(members)
        self._changes: ServerChanges | None = None
        """Set once the job runs, unless its servers have an updater, which may keep state of its own."""

    @property
    def takes_late_servers(self) -> bool:
        return self._changes is not None and self.phase is Phase.RUNNING

    def status(self) -> dict[str, Any]:
        return super().status() | (self._changes.status() if self._changes else {})

    def drain(self) -> list[tuple[Peer, Control]]:
        messages = super().drain()
        if self._changes is None:
            return messages
        is_over = self.failure or self.phase is Phase.OVER
        return self._changes.gate.last_words() + messages if is_over else self._changes.dispatch(messages)

    def _run(self) -> None:
        super()._run()
        if not self._start_messages.updater:
            parts = self._requests.catalog, self._start_messages, self._clients, self._ledger
            self._changes = ServerChanges(self.members, *parts, self._send, self._log)

    def _advance(self) -> None:
        if self._changes and self._changes.has_news:
            self._probes.deadlock.reset()
        super()._advance()
        if self._changes and self.phase is Phase.RUNNING:
            self._stop_waiting_for(self._changes.advance())

    def _free(self, segments: tuple[int, ...]) -> None:
        super()._free(segments)
        if self._changes:
            self._changes.free(segments)

    # Those who come

    def _admit(self, peer: Peer, hello: JoinWorker | JoinServer) -> None:
        if not (self._changes and self.takes_late_servers and isinstance(hello, JoinServer)) or hello.relays:
            super()._admit(peer, hello)
            return
        try:
            if hello.memory_bytes_max and not self._start_messages.record.limited:
                raise Mismatch(
                    "the job has started without any --max-memory, so it does not count memory. Leave it out."
                )
            shards = self.members.admit_late(peer, hello)
        except KVStoreError as error:
            self._send(peer, Fail.of(error))
            return
        if shards:
            self._or_fail(functools.partial(self._changes.join, shards))

    def _greet_newcomer(self, newcomer: AnyMember) -> None:
        super()._greet_newcomer(newcomer)
        if self._changes:
            self._changes.greet(newcomer.peer, is_worker=True)

    def _start_client(self, client: Client) -> None:
        super()._start_client(client)
        if self._changes:
            self._changes.greet(client.peer, is_worker=False)

    # Those who go

    def _expel(self, member: AnyMember, how: str) -> None:
        if not (self._changes and (shard := self._running_shard(member))):
            super()._expel(member, how)
        elif not self._lose(shard, error := member.lost(how)):
            self.fail(self._changes.explain(shard, error))
            super()._expel(member, how)

    def _remove(self, member: AnyMember, error: KVStoreError | None) -> None:
        if self._changes:
            self._changes.gate.forget(member.peer)
            if self.members.elasticity:
                self._changes.note_keeping(member.peer)
        super()._remove(member, error)

    def _running_shard(self, member: AnyMember) -> Shard | None:
        is_shard = isinstance(member.hello, JoinServer) and not member.hello.relays
        return cast(Shard, member) if is_shard and self.takes_late_servers else None

    def _lose(self, shard: Shard, error: KVStoreError) -> bool:
        """Go on without it, if that loses nothing."""
        if not (self._changes and self._changes.can_spare(shard)):
            return False
        peers = [one.peer for one in self.members.siblings(shard)]
        self._or_fail(functools.partial(self._changes.lose, shard, error))
        self._stop_waiting_for(peers)
        return True

    def _stop_waiting_for(self, shards: list[Peer]) -> None:
        for peer in shards:
            self._clients.confirm(peer)
            if self._boundaries:
                self._boundaries.confirm(peer)

    # Their messages

    def _receive_from(self, member: AnyMember, message: Control) -> None:
        if (changes := self._changes) is None:
            super()._receive_from(member, message)
            return
        shard = self._running_shard(member)
        match message:
            case Booked() if shard and shard.number is None:
                self._or_fail(functools.partial(changes.note_arrived, shard))
            case Booked(serial):
                changes.gate.confirm(member.peer, serial)
            case CanResend():
                changes.note_keeping(member.peer)
            case ReplicaComplete() | Frozen() if shard:
                changes.homes.note(message)
            case NoRoom() if shard:
                self._or_fail(functools.partial(changes.note_no_room, message))
            case Unreachable() if self._start_messages.keeps:
                self._judge_later(member.peer, message)
            case Leave() if shard and shard.number is not None:
                self._or_fail(functools.partial(changes.leave, shard))
            case Fail(ServerLost.__name__) if shard and self._lose(shard, message.error()):
                pass
            case _:
                super()._receive_from(member, message)

    def _receive_from_client(self, client: Client, message: Control) -> None:
        if isinstance(message, Unreachable) and self._changes and self._start_messages.keeps:
            self._judge_later(client.peer, message)
        else:
            super()._receive_from_client(client, message)

    def _judge_later(self, peer: Peer, report: Unreachable) -> None:
        """The server may have died, which takes a moment to notice."""
        self._probes.after_a_wave(functools.partial(self._judge, peer, report))

    def _judge(self, peer: Peer, report: Unreachable) -> None:
        if report.shard in self.members.gone_shards or self.phase is not Phase.RUNNING:
            return
        failure, members = Fail(ServerLost.__name__, report.text), self.members
        shard = next((one for one in members.servers if one.number == report.shard), None)
        if peer in self._clients.present:
            self.receive(peer, failure)
        elif (reporter := members.present.get(peer)) and not (shard and self._mend(reporter, shard, failure)):
            super()._receive_from(reporter, failure)

    def _mend(self, reporter: AnyMember, shard: Shard, failure: Fail) -> bool:
        """Go on without a server at one end of a link. If not, the failure is the reporter's own."""
        changes, members = self._changes, self.members
        assert changes is not None
        for late in (one for one in reversed(members.servers) if one.late and one in (reporter, shard)):
            if not changes.leads(late) and self._lose(late, failure.error()):
                return True
        is_worker = isinstance(reporter.hello, JoinWorker)
        if self.replicas == 1 or (is_worker and reporter.number not in members.active):
            return False
        for end in self._cut_links.ends(reporter, shard):
            if (server := self._running_shard(end)) is None:
                if self._can_spare(end) and len(members.active) > members.workers_min:
                    return False
            elif server.hello.coordinates:
                pass
            elif self._lose(server, failure.error()):
                return True
            elif self._running_shard(reporter) is None:
                # It has some value's only copy, and the other servers can still fetch that.
                self._log(logging.WARNING, failure.text)
                try:
                    changes.leave(server)
                except ServerLost:
                    self.fail(failure.error())
                return True
        return False
