"""Servers that join a running job, leave it or are lost, and what everyone is told about that."""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from kvserver.core.control.clients import Client, Clients
from kvserver.core.control.gate import Gate, Mail
from kvserver.core.control.homes import Homes
from kvserver.core.control.key_catalog import Catalog
from kvserver.core.control.ledger import Ledger
from kvserver.core.control.membership import AnyMember, Member, Membership, Peer
from kvserver.core.control.start_messages import StartMessages
from kvserver.errors import KVStoreError, ServerLost
from kvserver.wire.books import Witnesses
from kvserver.wire.control import Control, Fail, JoinServer, Start, Stop
from kvserver.wire.replicas import Books, NoRoom, Placement

Shard = Member[JoinServer]


class ServerChanges:
    """It exists while the job runs. An error that a method raises ends the job."""

    def __init__(
        self,
        members: Membership,
        catalog: Catalog,
        start_messages: StartMessages,
        clients: Clients,
        ledger: Ledger,
        send: Callable[[Peer, Control], None],
        log: Callable[[int, str], None],
    ) -> None:
        self._members, self._catalog, self._start_messages = members, catalog, start_messages
        self._clients, self._ledger, self._send, self._log = clients, ledger, send, log
        self._holders = catalog.placer.holders
        self.homes = Homes(self._holders, ledger)
        self.gate = Gate(members, ledger)
        self._homed = catalog.placer.segments
        self._unkept: set[Peer] = set()
        """The senders that may have a push under way which they could not repeat."""
        self._too_large: set[tuple[int, int]] = set()
        """Each is a hashed table's segment, and a server that has had no room for it."""
        self._arriving: set[Peer] = set()
        """The new shards that might not yet come back to a new coordinator."""
        self._strangers: list[Shard] = []
        """The shards that have yet to get all homes."""
        self._witnesses: set[tuple[int, ...]] = set()
        """As in `Witnesses`, until all servers have confirmed the newest books."""
        self._has_new_routes = self._holders.replicas > 1
        self._must_keep = self._tells_all = False
        self._is_uneven = self._is_busy = False

    @property
    def has_news(self) -> bool:
        """Whether messages are held back, which may wake a worker."""
        return not self.gate.is_open

    def status(self) -> dict[str, Any]:
        sizes, homes = self._holders.sizes_bytes, self.homes.of.values()
        lone = [home for home in homes if not any(copy.complete for copy in home.replicas)]
        return {
            "failovers": self._ledger.tallies.get("failovers", 0),
            "moving_bytes": sum(sizes[segment] for segment in self.homes.unsettled),
            "unprotected_bytes": sum(sizes[home.segment] for home in lone) * (self._holders.replicas > 1),
        }

    def greet(self, peer: Peer, *, is_worker: bool) -> None:
        """Call it after sending a `Start` to a late worker or a client."""
        if (placement := self.homes.all()[1]).replica_sets:
            self._send(peer, placement)
        if is_worker and self._ledger.is_kept and self._members.gone_shards:
            self._send(peer, Books(0, gone=tuple(self._members.gone_shards)))

    def free(self, segments: tuple[int, ...]) -> None:
        self.add_witnesses(self.homes.of[one].holders for one in segments if one in self.homes.of)
        self.homes.free(segments)

    def add_witnesses(self, groups: Iterable[tuple[int, ...]]) -> None:
        if self._ledger.is_kept:
            self._set_witnesses(self._witnesses.union(groups))

    def _set_witnesses(self, groups: set[tuple[int, ...]]) -> None:
        self._witnesses = groups
        self._ledger.put(("witnesses",), Witnesses(tuple(sorted(groups))) if groups else None)

    def _loses_witnesses(self, numbers: set[int]) -> bool:
        return any(map(numbers.union(self._members.gone_shards).issuperset, self._witnesses))

    def take_over(self, lost: list[list[Shard]], strangers: list[Shard]) -> None:
        """Go on without these servers, as a new coordinator that does not know who has heard what."""
        shards = [shard for own in lost for shard in own]
        cause = (
            f"{' and '.join(str(own[0]) for own in lost) or 'nothing'} did not come back with the coordinator"
        )
        if segments := self.homes.lost_with(numbers := {shard.number or 0 for shard in shards}):
            raise ServerLost(f"{cause}. {self._loss_text(segments)}")
        if self._loses_witnesses(numbers):
            raise ServerLost(f"{cause}, and the job could go on there. Restart from a checkpoint.")
        self._remove(shards, Fail.of(ServerLost(f"{cause}, and the job goes on without it")))
        self.add_witnesses([tuple(shard.number or 0 for shard in self._members.servers)])
        if shards:
            self._fail_over(numbers, cause)
        self._tells_all, self._strangers = True, strangers
        self._rearrange()

    def join(self, shards: list[Shard]) -> None:
        """With replicas, a server gets no keys before it has books: it would end with the coordinator."""
        if not self._ledger.is_kept:
            self._take_in(shards)
            return
        for shard in shards:
            self._arriving.add(shard.peer)
            self._send(shard.peer, Books(0, whole=True))

    def note_arrived(self, shard: Shard) -> None:
        """Call it when a shard that has no number has confirmed its first books."""
        self._arriving.discard(shard.peer)
        shards = self._members.siblings(shard)
        if self._arriving.isdisjoint(one.peer for one in shards):
            self._take_in(shards)

    def _take_in(self, shards: list[Shard]) -> None:
        self._members.number_late(shards)
        self._strangers += shards
        self._too_large = {pair for pair in self._too_large if pair[1] != shards[0].server}
        self._log(logging.INFO, f"{shards[0]} has joined, and takes its share")
        self._rearrange()

    def leave(self, shard: Shard) -> None:
        if not shard.leaving:
            for one in self._members.siblings(shard):
                one.leaving = True
                self._members.book(one)
            self._log(logging.INFO, f"{shard} is handing over its keys")
            self._rearrange()

    def can_spare(self, shard: Shard) -> bool:
        if shard.number is None:
            return True
        self._home_new_segments()
        is_extra, numbers = self._holders.replicas > 1 or shard.late or shard.leaving, self._numbers(shard)
        return is_extra and not (self.homes.lost_with(numbers) or self._loses_witnesses(numbers))

    def leads(self, shard: Shard) -> bool:
        numbers = self._numbers(shard)
        return any(self.homes.at(segment).primary in numbers for segment in self._holders.of)

    def explain(self, shard: Shard, error: KVStoreError) -> KVStoreError:
        """The error of a job that cannot spare this shard."""
        if self._holders.replicas == 1 or not (lost := self.homes.lost_with(self._numbers(shard))):
            return error
        return ServerLost(f"{error}. {self._loss_text(lost)}")

    def _loss_text(self, segments: list[int]) -> str:
        return f"All copies of {self._catalog.key_text_of(segments[0])} are lost. Restart from a checkpoint."

    def lose(self, shard: Shard, error: KVStoreError) -> None:
        """Go on without a shard that can be spared, and without the others of its server."""
        numbers = self._numbers(shard)
        self._remove(self._members.siblings(shard), Fail.of(error))
        if numbers:
            self._fail_over(numbers, str(error))
            self._rearrange()

    def _fail_over(self, numbers: set[int], cause: str) -> None:
        if promoted := self.homes.remove(numbers):
            self._ledger.take_number("failovers")
        self._log(
            logging.WARNING, f"{cause}. The job goes on" + ", with the copies of its keys" * bool(promoted)
        )

    def note_no_room(self, report: NoRoom) -> None:
        if (shard := self.homes.drop_copy(*report)) is not None:
            self._too_large.add((report.segment, server := self._holders.server_of[shard]))
            self._log(
                logging.WARNING,
                f"server {server} has no room for a copy of {self._catalog.key_text_of(report.segment)}",
            )
            self._rearrange()

    def note_keeping(self, peer: Peer) -> None:
        """The sender can repeat all its pushes, or the job goes on without them."""
        if peer in self._unkept:
            self._unkept.remove(peer)
            self.homes.retry()

    def _home_new_segments(self) -> None:
        if self._holders.replicas > 1 and self._homed < (count := self._catalog.placer.segments):
            for segment in range(self._homed, count):
                if segment in self._holders.of:
                    self.homes.add(segment)
            self._homed = count
            self._ledger.set_tally("segments", count)

    def advance(self) -> list[Peer]:
        """Return the shards that have now left."""
        if self._witnesses and self.gate.is_open:
            self._set_witnesses(set())
        self._home_new_segments()
        self.homes.advance(may_freeze=not self._unkept)
        if self.homes.unsettled or self._witnesses or not self._is_busy:
            return []
        if leavers := [shard for shard in self._members.servers if shard.leaving]:
            self._log(
                logging.INFO, ", ".join(one.name for one in leavers if not one.hello.shard) + " has left"
            )
            self._remove(leavers, Stop())
        if self._is_uneven:
            self._rearrange(evens=True)
            self.advance()
        else:
            self._is_busy = False
            self._log(
                logging.INFO,
                f"{lone:,} bytes have no copy, for want of a server"
                if (lone := self.status()["unprotected_bytes"])
                else "all keys and copies are in their places",
            )
        return [shard.peer for shard in leavers]

    def dispatch(self, mail: Mail) -> Mail:
        """Add what must be told of the changes, and return what may be sent now."""
        to_shards, to_senders = self.homes.take_changes(whole=self._tells_all)
        if not (self._has_new_routes or any(to_shards) or any(to_senders)):
            return mail if self.gate.is_open else self.gate.pass_on([], mail)
        members, to_senders = self._members, to_senders._replace(resends=self._must_keep)
        shards = [shard for shard in members.servers if shard.number is not None]
        introductions = [
            item for shard in shards if shard in self._strangers for item in self._introduce(shard)
        ]
        first = introductions + self._addressed(
            to_shards, [one for one in shards if one not in self._strangers]
        )
        # A worker's `Start` comes before any `Placement`, and that before the place of any new key.
        starts = [item for item in mail if isinstance(item[1], Start | Placement)]
        rest = [item for item in mail if not isinstance(item[1], Start | Placement)]
        relays = {relay.peer for relay in members.relays}
        second = [item for item in starts if item[0] in relays] + self._addressed(to_senders, members.relays)
        last = [item for item in starts if item[0] not in relays]
        last += self._addressed(to_senders, [*members.present_workers, *self._clients.started()])
        self._has_new_routes = self._must_keep = self._tells_all = False
        self._strangers = []
        return self.gate.pass_on([first, second], last + rest)

    def _introduce(self, shard: Shard) -> Mail:
        messages: list[Control] = [self._start_messages.for_late(shard), *self._clients.admissions()]
        return [(shard.peer, message) for message in messages] + self._addressed(self.homes.all()[0], [shard])

    def _addressed(self, placement: Placement, peers: Sequence[AnyMember | Client]) -> Mail:
        if not self._has_new_routes:
            return [(one.peer, placement) for one in peers if any(placement)]
        messages = self._start_messages
        routes = (
            messages.routes_of_client(one.number) if isinstance(one, Client) else messages.routes_of(one)
            for one in peers
        )
        return [(one.peer, placement._replace(routes=own)) for one, own in zip(peers, routes, strict=True)]

    def _numbers(self, shard: Shard) -> set[int]:
        return {one.number for one in self._members.siblings(shard) if one.number is not None}

    def _remove(self, shards: list[Shard], last_words: Control) -> None:
        for shard in shards:
            if shard.present:
                self._send(shard.peer, last_words)
            self._members.retire(shard)
            self.gate.forget(shard.peer)
            self._arriving.discard(shard.peer)
            self._has_new_routes |= shard.number is not None

    def _rearrange(self, evens: bool = False) -> None:
        """Work out where the segments ought to be. Evening out waits until all have their copies."""
        self._home_new_segments()
        before = {segment: self.homes.at(segment) for segment in self._holders.of}
        messages = self._start_messages
        if not messages.keeps:
            messages.keeps = self._must_keep = True
            senders: list[AnyMember] = [*self._members.workers, *self._members.relays]
            # One that has left a fixed job may have a push in an open round, and is waited for in vain.
            self._unkept = {one.peer for one in senders if one.present or not self._members.elasticity}
        if not (
            messages.update(self._catalog)
            and not self._catalog.rearrange(before, self._too_large, evens=evens)
        ):
            leaver = next((one for one in self._members.servers if one.leaving), "the last server")
            raise ServerLost(f"{leaver} was stopped by SIGTERM, and no other server has room for its keys")
        self.homes.review(before)
        self._is_uneven, self._is_busy = not evens, True
        self._has_new_routes |= not evens
