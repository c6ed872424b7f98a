"""A shard holds part of a server's values. It takes workers' batches, and replies in priority order."""

import contextlib
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np

from kvserver.core.link.byte_time import ByteTime
from kvserver.core.link.flow_control import Link, drain, owe_acknowledgements, report
from kvserver.core.link.window import Window
from kvserver.core.names import mask_of, ranks_in
from kvserver.core.shard.clients import ClientService
from kvserver.core.shard.contents.updates import Updates
from kvserver.core.shard.coordinator_backup import CoordinatorBackup
from kvserver.core.shard.readers import Reader, reader_class, reject_freed
from kvserver.core.shard.replicas.roles import Roles
from kvserver.core.shard.rounds.borrowed_pushes import BorrowedPush, BorrowedPushes
from kvserver.core.shard.rounds.rounds import Rounds
from kvserver.core.shard.segments import NewRounds, Segments
from kvserver.errors import KVStoreError, ProtocolError
from kvserver.limits import CHUNK_VALUES, FIRST_CLIENT, FIRST_SHARD
from kvserver.wire import control, data
from kvserver.wire.control import Control, Fail
from kvserver.wire.data import INIT_ROUND, NO_ROUND, Batch, Entry
from kvserver.wire.keys import Free
from kvserver.wire.replicas import LogEntries, Placement

_URGENCY = operator.itemgetter(0)
_CATCH_UPS_MAX = 4
_READERS_SAMPLED_MAX = 64


class ShardObserver(Protocol):
    """Times the work, with a clock of its own."""

    def working(self) -> None:
        """The shard starts to process the pushes that have arrived."""

    def added(self, sender: int, push: data.Push, segment: data.Open) -> None:
        """The shard has processed one of those pushes."""


class Shard:
    def __init__(self, updates: Updates, new_rounds: NewRounds | None = None) -> None:
        self.segments = Segments(updates, new_rounds)
        self._ending: control.EndJob | None = None
        self._outbox: list[Control] = []
        self.backup = CoordinatorBackup()
        self.roles = Roles(self.segments, self._outbox.append)
        self.clients = ClientService(self.segments, self.roles)
        self.observer: ShardObserver | None = None
        self._job: control.Serve | None = None
        self._reset()

    def _reset(self) -> None:
        """Set up what lasts for one job."""
        self.links: dict[int, Link] = {}
        """By the worker's number."""
        self._gone = 0
        self._near: set[int] = set()
        self._byte_time = ByteTime()
        self._readers: dict[int, dict[int, Reader]] = {}
        self._pushes: list[tuple[float, int, data.Push, tuple[int, float] | None]] = []
        """Pushes to process, with their urgency and sender and, if borrowed, their batch and its arrival."""
        self.borrowed = BorrowedPushes()
        self._awaiting_quorum: dict[int, Rounds] = {}
        self._in_grace = False
        self._recent: dict[int, tuple[float, dict[int, data.AskCatchUp]]] = {}
        """For each sender: the priority of its last slice, and what it has pushed since its priority rose."""

    @property
    def waits_on_time(self) -> bool:
        """While it does, `drain` must be called again soon."""
        links = itertools.chain(self.links.values(), self.roles.links(), self.clients.links().values())
        return (
            bool(self.borrowed) or self._in_grace or self.clients.are_held_back or owe_acknowledgements(links)
        )

    def receive_control(self, message: Control) -> Control | None:
        """Handle a message from the coordinator, and return the reply if it needs one."""
        match message:
            case control.Serve():
                self._begin_job(message)
            case control.EndJob():
                self._end_job()
                self._ending = message
            case control.Admit(newcomers, near, ring_bytes):
                self._add_senders([one for one in newcomers if one not in self.links], near, ring_bytes)
                self._expect()
            case control.AdmitClient(number, role):
                self.clients.add(number, role)
            case control.Left(number) if number >= FIRST_CLIENT:
                self.clients.remove(number)
            case control.Left(rank) if self._job and self._job.elastic:
                try:
                    self._drop(rank)
                except (KVStoreError, MemoryError) as error:  # From a round that has now closed.
                    self.tell_coordinator(Fail.of(error))
            case control.Left(rank):
                self._gone |= 1 << rank
                for segment in self.segments.values():
                    segment.abandon(self._gone)
            case Free(segments, pieces):
                self._work()
                self.segments.free(segments)
                self.segments.delete(pieces)
                self._recent.clear()
            case Placement():
                self._place(message)
            case LogEntries():
                self.backup.append(message)
            case control.Confirm(serial):
                return control.Confirmed(serial)
            case control.Probe():
                return self.report()
            case _:
                raise ProtocolError(f"a server does not take {type(message).__name__}")
        return None

    def report(self) -> control.Report:
        links = [link for sender, link in self.links.items() if not self._gone >> sender & 1]
        busy = self._pushes or self._in_grace or self.roles.primary.has_work
        own = report([*links, *self.roles.links()], blocked=not busy)
        return own._replace(awaited=ranks_in(self._awaited()))

    def tell_coordinator(self, message: Control) -> None:
        """Send it, and again if the coordinator is started again."""
        self.backup.note_sent(message, self._job and self._job.job)
        self._outbox.append(message)

    def rejoin(self) -> list[Control]:
        """What to send first to a coordinator that has been started again. Clients have to connect anew."""
        for number in list(self.clients):
            self.clients.remove(number)
        self._outbox.clear()
        return self.backup.rejoin(self._job and self._job.job)

    def drain_control(self) -> list[Control]:
        if self._ending is not None and self.roles.primary.is_drained:
            own = [number for number in self.segments if self.roles.is_primary(number)]
            written = tuple(number for number in own if self.segments[number].is_written)
            self._outbox.append(
                control.ClosedRounds(self.segments.closed_rounds(own), self._ending.serial, written)
            )
            self._ending = None
        messages, self._outbox[:] = self._outbox[:], []
        return messages

    def link_to(self, sender: int) -> Link | None:
        if sender >= FIRST_CLIENT:
            return self.clients.links().get(sender)
        return self.roles.primary.links.get(sender - FIRST_SHARD) or self.links.get(sender)

    def receive_changes(self, primary: int, batch: Batch, now_s: float) -> None:
        """Take a batch from the primary of some of this shard's replicas."""
        with self._reporting_errors():
            self.roles.follower.receive(primary, batch, now_s)

    def drain_to_primaries(self, now_s: float) -> list[tuple[int, Batch]]:
        return drain(self.roles.follower.links, now_s)

    def receive(self, sender: int, batch: Batch, now_s: float, owned: bool = False) -> None:
        """Take a batch. Unless it is `owned`, its payloads are valid only until it is acknowledged."""
        if sender >= FIRST_CLIENT:
            self.clients.receive(sender, batch, now_s)
            return
        if sender >= FIRST_SHARD:
            if sender - FIRST_SHARD not in self.roles.gone:
                self.roles.primary.receive(sender - FIRST_SHARD, batch, now_s)
            return
        if sender not in self.links:
            if self._gone >> sender & 1:
                return  # The worker was dropped from the job, and does not know yet.
            raise ProtocolError(f"sender {sender} is not in the job")
        link = self.links[sender]
        link.receive(batch, now_s)
        lent = None if owned else (link.received, now_s)
        for entry in link.entries(batch):
            if type(entry) is not data.Push:
                self._take(sender, entry)
            elif self.roles.accepts(sender, entry.segment):
                self._pushes.append((-entry.priority, sender, entry, lent))
                # Not needed if a worker shares this host: its pushes keep the link busy between replies.
                if not self._near:
                    self._request_catch_up(sender, entry)

    def drain(self, now_s: float) -> list[tuple[int, Batch]]:
        """Do the work that has come in, most urgent first, and return what to send to whom."""
        if self._pushes:
            self._work()
        if self._awaiting_quorum:
            with self._reporting_errors():
                self._close_overdue(now_s)
        if self.roles.primary.has_work:
            with self._reporting_errors():
                self.roles.primary.advance()
        if self.borrowed:
            # After the work, so that slices which arrived together are added without being copied.
            with np.errstate(all="ignore"):
                self.borrowed.release(now_s)
        batches = drain(self.links, now_s)
        if to_replicas := self.roles.primary.links:
            # They go first, since all replies wait for them.
            batches[:0] = [(FIRST_SHARD + shard, batch) for shard, batch in drain(to_replicas, now_s)]
        return batches + self.clients.drain(self.links.values(), now_s) if self.clients else batches

    @contextlib.contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        """For changes that no push is there to be refused for."""
        try:
            with np.errstate(all="ignore"):
                yield
        except (KVStoreError, MemoryError) as error:
            self.tell_coordinator(Fail.of(error))

    def _begin_job(self, job: control.Serve) -> None:
        self._end_job()
        self._job, self._ending, self.segments.everyone = job, None, 0
        self._add_senders([*range(job.workers), *job.admitted], job.near, job.ring_bytes)
        self.segments.begin_job(job)
        self.roles.primary.resume_fills()
        for rank in job.left:
            self.receive_control(control.Left(rank))

    def _end_job(self) -> None:
        self._work()
        for link in self.links.values():
            link.discard()
        self._reset()
        self.roles.end_job()
        self.segments.close_scans(lambda sender: sender < FIRST_CLIENT)

    def _place(self, placement: Placement) -> None:
        self._work()
        self.roles.place(placement)
        self._recent.clear()
        if ended := {one.segment for one in placement.replica_sets if not self.roles.leads(one.segment)}:
            for readers in self._readers.values():
                for id in [id for id, reader in readers.items() if reader.pull.segment in ended]:
                    del readers[id]

    def _close_overdue(self, now_s: float) -> None:
        waiting = {number: one for number, one in self._awaiting_quorum.items() if number in self.segments}
        with np.errstate(all="ignore"):
            self._in_grace = sum(rounds.close_overdue(now_s) for rounds in waiting.values()) > 0
        self._awaiting_quorum = {number: one for number, one in waiting.items() if one.awaits_quorum}

    def _awaited(self) -> int:
        """The ranks that block workers who have already pushed, judged by a sample of the oldest pulls."""
        waiting = [readers for readers in self._readers.values() if readers][:_READERS_SAMPLED_MAX]
        awaited = 0
        for readers in waiting:
            for reader in itertools.islice(readers.values(), _READERS_SAMPLED_MAX // len(waiting)):
                segment = self.segments.get(reader.pull.segment)
                missing = segment.awaited(reader.pull) if segment else 0
                if not missing >> reader.sender & 1:
                    awaited |= missing
        return awaited

    def _add_senders(self, senders: list[int], near: tuple[int, ...], ring_bytes: int) -> None:
        self._near.update(near)
        siblings = len(self.links) + len(senders)
        for sender in senders:
            self.links[sender] = Link(Window(siblings, ring_bytes if sender in near else 0, self._byte_time))
            self._readers[sender] = {}
        self.segments.everyone |= mask_of(senders)

    def _drop(self, sender: int) -> None:
        """Remove a worker from an elastic job. The pushes that it has already delivered still count."""
        self._work()
        self._gone |= 1 << sender
        self.segments.everyone &= ~self._gone
        self._near.discard(sender)
        for by_sender in (self.links, self._readers, self._recent):
            by_sender.pop(sender, None)
        self._expect()

    def _expect(self) -> None:
        with np.errstate(all="ignore"):
            for segment in self.segments.values():
                if segment.rounds:
                    segment.rounds.expect(self.segments.everyone)

    def _work(self) -> None:
        pushes, self._pushes = self._pushes, []
        pushes.sort(key=_URGENCY)
        if (observer := self.observer) is not None:
            observer.working()
        # Inf and NaN are values like any other here: a loss scaler relies on getting them back.
        with np.errstate(all="ignore"):
            borrowed: dict[int, list[BorrowedPush]] = {}
            for _, sender, push, lent in pushes:
                if push.segment not in self.segments and self.segments.is_freed(push.segment):
                    continue
                try:
                    segment = self.segments[push.segment]
                    if not abs(push.scale) < 2.0**63 and segment.contents.stored.dtype.kind in "iu":
                        raise ProtocolError(f"a scale of {push.scale:g} for integers")
                    if push.round == NO_ROUND or (rounds := segment.rounds) is None:
                        segment.write(1 << sender, push, owned=not lent)
                    else:
                        rounds.contribute(
                            self._ranks_in(sender, push) if push.ranks else 1 << sender, push, owned=not lent
                        )
                        if rounds.awaits_quorum:
                            self._awaiting_quorum[push.segment] = rounds
                        if lent and push.data is not None:
                            borrowed.setdefault(sender, []).append(
                                BorrowedPush(*lent, rounds, push.lo, push.hi)
                            )
                    if observer is not None:
                        observer.added(sender, push, segment.contents.spec)
                except (KVStoreError, MemoryError) as error:
                    rejection = data.Rejected(push.id, push.lo, push.hi, *Fail.of(error))
                    self.links[sender].notify(rejection)
        for sender, new in borrowed.items():
            self.borrowed.add(self.links[sender], new)

    def _ranks_in(self, sender: int, push: data.Push) -> int:
        known = self.segments.everyone | self._gone
        if sender not in push.ranks or not all(rank >= 0 and known >> rank & 1 for rank in push.ranks):
            raise ProtocolError(f"a sum from sender {sender} for ranks {push.ranks!r:.80}")
        return mask_of(set(push.ranks))

    def _take(self, sender: int, entry: Entry) -> None:
        link, readers = self.links[sender], self._readers[sender]
        match entry:
            case data.Pull() if not self.roles.accepts(sender, entry.segment):
                pass
            case data.Pull():
                if entry.id in readers:
                    raise ProtocolError(f"a second pull with id {entry.id}")
                if entry.segment not in self.segments and self.segments.is_freed(entry.segment):
                    reject_freed(link, entry)
                    return
                segment = self.segments[entry.segment]
                new = reader_class(entry.want)(sender, entry, segment.contents, link, readers)
                if entry.round != NO_ROUND and segment.rounds is not None:
                    segment.rounds.read(new)
                else:
                    if segment.log is not None:
                        self._work()  # It is answered after the pushes that came before it.
                    segment.read(new)
                if self._gone and not self.segments.job.elastic:
                    segment.abandon(self._gone)
            case data.Open():
                self.roles.open(sender, entry)
            case data.Promote():
                if (reader := readers.get(entry.id)) and reader.pull.segment in self.segments:
                    reader.priority = entry.priority
                    link.enqueue(reader)
                    if rounds := self.segments[reader.pull.segment].rounds:
                        rounds.promote(reader, entry.priority)
            case control.AskMissing():
                self._report_missing(link, entry.id, readers.get(entry.id))
            case _:
                raise ProtocolError(f"a server does not take {type(entry).__name__}")

    def _request_catch_up(self, sender: int, push: data.Push) -> None:
        """When a worker switches to a more urgent key, ask the others to catch up with it on its last keys.

        Each worker is interrupted at a slightly different offset, and a round closes only up to the smallest
        of them. Without catching up, the links that carry replies would idle, and a saturated link never
        makes up for lost time.
        """
        _, segment, lo, hi, round, _, priority = push[:7]
        earlier, reached = self._recent.get(sender) or (priority, {})
        if priority > earlier:
            for last in reached.values():
                rounds = self.segments[last.segment].rounds
                lacking = rounds.missing(last.hi - 1, last.hi, last.round) if rounds else 0
                for other, link in self.links.items():
                    if lacking >> other & 1 and other != sender:
                        link.hint(last)
            reached = {}
        if round > INIT_ROUND and hi - lo > CHUNK_VALUES and segment in self.segments:
            reached[segment] = data.AskCatchUp(segment, round, hi)
            if len(reached) > _CATCH_UPS_MAX:
                del reached[next(iter(reached))]
        self._recent[sender] = priority, reached

    def _report_missing(self, link: Link, id: int, reader: Reader | None) -> None:
        def answer(ranks: Iterable[int]) -> None:
            link.notify(control.Missing(id, tuple(ranks)))

        if reader is None or reader.pull.segment not in self.segments:
            answer(())
        elif (segment := self.segments[reader.pull.segment]).rounds and reader.pull.round != NO_ROUND:
            segment.rounds.inquire(reader, answer)
        else:
            answer(ranks_in(segment.awaited(reader.pull)))
