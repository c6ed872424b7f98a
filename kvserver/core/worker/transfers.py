"""A worker's side of the data path: sends operations over its links, and fills their targets.

The operations on a key run in order. A push starts when all earlier ones have finished. So a server has one
open round of the key, and later rounds wait here without delaying other keys. A pull starts as soon as the
push before it has started, and waits on the server. `dist_async` has no rounds, so there a pull also waits
for all earlier operations to finish.

User threads submit operations, and one driver thread runs the cycle below. All methods need the shared lock
except `load` and `write`, which do all the copying and coding and touch only the driver's own state.

    write(replies)    record_replies(replies)    schedule()    load()    send the batches

Between two cycles the driver may call `place`, which sends open requests again if their segments have moved.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import Protocol

from kvserver.core.link.flow_control import Link, Stream, drain, owe_acknowledgements
from kvserver.core.link.window import Window
from kvserver.core.names import unknown_key
from kvserver.core.worker.deferred_payloads import DeferredPayload, make_payloads
from kvserver.core.worker.operations import Call, Key, Operation
from kvserver.core.worker.owners import End, Owners
from kvserver.core.worker.replies import OpenRequests, Reply, write_results
from kvserver.core.worker.requests import CatchUp, Request, plan
from kvserver.core.worker.routing import Routing
from kvserver.errors import ProtocolError, UnknownKey
from kvserver.limits import CHUNK_VALUES, FIRST_CLIENT
from kvserver.wire import data
from kvserver.wire.control import AskMissing, Fail, Missing, Start
from kvserver.wire.data import NO_ROUND, NO_VALUE, Batch, Entry, Op
from kvserver.wire.replicas import Placement
from kvserver.wire.update_rules import unpack_rule


class TransferObserver(Protocol):
    """Times the transfers, with a clock of its own."""

    def submitted(self, operations: list[Operation]) -> None: ...

    def sent(self, request: Request) -> None:
        """Part of the request is about to be sent."""

    def delivered(self, request: Request) -> None:
        """The server has received the request's whole push."""

    def answered(self, request: Request) -> None:
        """Part of the request's result has been stored."""


class Transfers:
    def __init__(self, changed: list[Call]) -> None:
        """Calls are appended to `changed` when they become done or finished, or an inquiry is answered."""
        self._routing = Routing()
        self.links, self.to_owners = self._routing.links, self._routing.to_owners
        self.all_links = self._routing.all_links
        self._owners: Owners | None = None
        self.resends = False
        """Whether new requests can be repeated."""
        self._sent_unbuffered: list[Request] | None = None
        self.observer: TransferObserver | None = None
        self.round = 0
        """The highest round pushed so far, judged by the first key of each call."""
        self._sending_s = 0.0
        self._sending_since_s: float | None = None
        self._rank = 0
        self._changed = changed
        self._ids = itertools.count()
        self._repeated_ids = itertools.count(-(2**62))
        self._startable: list[Operation] = []
        self._requests = OpenRequests()
        self._pushing: dict[int, Request] = {}
        """By segment, the pieces of large keys that are not yet delivered."""
        self._catch_ups: dict[int, data.AskCatchUp] = {}
        self._opened: dict[int, tuple[Link, ...]] = {}
        self._inquiries: dict[int, list[Call]] = {}
        self._unloaded: list[DeferredPayload] = []
        self._written: list[Operation] = []

    def connect(self, start: Start) -> None:
        """Call it before the first `schedule`."""
        self._rank, self.resends = start.rank, start.resends
        self._routing.connect(start)

    def place(self, placement: Placement) -> None:
        if placement.resends and not self.resends:
            queued = (_request_of(stream) for link in self.all_links() for stream in link.streams())
            self.resends, self._sent_unbuffered = True, [*self._requests.values(), *queued]
        routes, moved = placement.routes, set()
        if leaving := self._routing.leaving(routes):  # A segment that was freed long ago does not move.
            moved = {
                one.piece.segment for one in self._requests.values() if self._routing.link(one) in leaving
            }
        moved |= self._routing.move(placement)
        self.forget(moved)
        # A request that has gone to an owner is for that one to repeat.
        stranded = (
            self._withdraw(
                lambda one: bool(one.piece.segment in moved and one.resend_buffer and not one.owner)
            )
            if moved
            else []
        )
        if routes:
            self._routing.reroute(routes)
        for request in stranded:
            self._repeat(request)

    def use_owners(self, owners: Owners, ring_bytes: int) -> None:
        """Send the pushes that are issued from now on to these, for as long as they are open."""
        self._owners = owners
        for number in owners.members:
            self.to_owners[End(owners.generation, number, False)] = Link(Window(ring_bytes=ring_bytes))

    def lose_owner(self, end: End) -> None:
        """Repeat to the servers what an owner has not answered. Its `Owners` must be closed."""
        if end in self.to_owners:
            stranded = self._withdraw(lambda one: one.owner == end)
            self.to_owners.pop(end).discard()
            for request in stranded:
                request.owner = None
                self._repeat(request)

    def cancel_sums(self) -> None:
        for request in self._withdraw(lambda one: bool(one.operations[0].ranks)):
            self._requests.pop(request.id, None)
            self._inquiries.pop(request.id, None)
            request.unanswered = 0
            self._delivered(request)

    def has_begun_buffering(self) -> bool:
        """True once: when the requests from before `resends` was set are over."""
        earlier = self._sent_unbuffered
        if earlier is None or any(one.unanswered or not one.delivered for one in earlier):
            return False
        self._sent_unbuffered = None
        return True

    @property
    def holds_pushes(self) -> bool:
        """Whether a push might yet have to be repeated."""
        held = (one for one in self._requests.values() if one.resend_buffer) if self.resends else ()
        return any(one.operations[0].op is not None for one in held)

    @property
    def has_work(self) -> bool:
        return bool(self._startable)

    @property
    def waits_on_time(self) -> bool:
        """While it does, `schedule` must be called again soon."""
        return owe_acknowledgements(self.all_links())

    @property
    def under_way(self) -> bool:
        return bool(self._requests)

    def sending_s(self, now_s: float) -> float:
        """The total time during which some sent data was unacknowledged."""
        return self._sending_s + (0.0 if self._sending_since_s is None else now_s - self._sending_since_s)

    def submit(self, call: Call, operations: list[Operation], advance_round: bool = True) -> None:
        if self._owners is not None:
            for operation in operations:
                self._choose_owners(self._owners, operation, advance_round)
        self._queue(call, operations, advance_round)
        if self.observer is not None:
            self.observer.submitted(operations)

    def submit_sum(self, call: Call, operation: Operation) -> None:
        self._queue(call, [operation], advance_round=False)

    def _choose_owners(self, owners: Owners, operation: Operation, advance_round: bool) -> None:
        """Owners sum the rounds of dense keys. A pull follows the push before it, whose result they keep."""
        key = operation.key
        if operation.op is not None and advance_round:
            if operation.rule and unpack_rule(operation.rule).quorum:
                owners.are_open = False  # A sum would wait for the slowest worker.
            if key.spec.sparse or not owners.are_open:
                key.shares = None
            elif key.shares is None or key.shares.owners is not owners:
                key.shares = owners.divide(key.scope, key.pieces, key.dtype.itemsize)
        if not operation.payloads:
            operation.shares = key.shares

    def _queue(self, call: Call, operations: list[Operation], advance_round: bool) -> None:
        call.operations = operations
        call.unfinished += len(operations)
        for operation in operations:
            key = operation.key
            pushes = operation.op is not None
            call.undelivered += pushes
            if key.asynchronous and advance_round and operation.op is not Op.BROADCAST:
                key.clock += pushes
                operation.call, operation.round, operation.clock = call, NO_ROUND, key.clock
            else:
                key.round += pushes and advance_round
                operation.call, operation.round = call, key.round
            if key.queue or call.awaits_buffers or call.is_held:
                self.promote(key, operation.priority)
                key.queue.append(operation)
                self._advance(key)
            else:
                key.queue.append(operation)
                operation.started = True
                self._startable.append(operation)
        if operations:
            self.round = max(self.round, operations[0].round, operations[0].clock)

    def release(self, call: Call) -> None:
        call.awaits_buffers = False
        self._advance_all(call)

    def resume(self, call: Call) -> None:
        call.is_held = False
        self._advance_all(call)

    def _advance_all(self, call: Call) -> None:
        for operation in call.operations:
            self._advance(operation.key)

    def is_pushing(self, segments: Iterable[int]) -> bool:
        """Whether a push to these segments is undelivered. An elastic job's `init` can finish before that."""
        return not self._pushing.keys().isdisjoint(segments)

    def forget(self, segments: Iterable[int]) -> None:
        """Drop the records of segments that will never be used again."""
        for segment in segments:
            self._catch_ups.pop(segment, None)
            self._opened.pop(segment, None)

    def inquire(self, call: Call) -> None:
        """Ask the servers which ranks the call's first unfinished operation is waiting for."""
        if operation := next((one for one in call.operations if not one.finished), None):
            # If it has not started, it waits for whatever the front of its queue waits for.
            blocking = operation if operation.request_ids else operation.key.queue[0]
            for request in self._open_requests(blocking):
                if request.announced and request.unanswered and (link := self._routing.link(request)):
                    call.asked += 1
                    self._inquiries.setdefault(request.id, []).append(call)
                    link.notify(AskMissing(request.id))

    def schedule(self, now_s: float) -> list[tuple[int | End, Batch]]:
        """What to send now, and to whom. Call `load` to fill in the payloads before sending."""
        startable, self._startable = self._startable, []
        for request in plan(startable, self._ids, self._unloaded) if startable else ():
            if self.resends or request.owner:
                request.enable_resending()
            self._send(request)
        batches: list[tuple[int | End, Batch]] = [*drain(self.links, now_s)]
        if self.to_owners:
            batches += drain(self.to_owners, now_s)
        # A period of sending can start only when a batch is sent, and end only when one arrives.
        if batches and self._sending_since_s is None and self._routing.is_sending():
            self._sending_since_s = now_s
        if self.observer is not None:
            for entry in (entry for _, batch in batches for entry in batch.entries):
                if isinstance(entry, data.Push | data.Pull | data.Part) and entry.id in self._requests:
                    self.observer.sent(self._requests[entry.id])
        return batches

    def load(self) -> None:
        if self._unloaded:
            loads, self._unloaded[:] = self._unloaded[:], []
            make_payloads(loads)

    def write(self, replies: list[Reply]) -> None:
        """Copy the replies' values into their targets. Pass the same replies to `record_replies` next."""
        entries: list[Entry] = []
        for server, batch, _ in replies:
            if (link := self._routing.link_to(server)) is None:
                batch.entries.clear()
                continue
            # If the batch has only `Part` entries, keep one: an empty batch would not be acknowledged.
            whole = link.entries(batch)
            batch.entries[:] = whole or batch.entries[:1]
            entries += whole
        self._written += write_results(entries, self._requests)

    def record_replies(self, replies: list[Reply]) -> None:
        for server, batch, arrived_s in replies:
            link = self._routing.link_to(server)
            for request in link.receive(batch, arrived_s) if link else ():
                assert isinstance(request, Request)
                if not request.is_delivered_by_answer:
                    self._delivered(request)
        if replies and self._sending_since_s is not None and not self._routing.is_sending():
            self._sending_s, self._sending_since_s = self.sending_s(replies[-1].arrived_s), None
        written, self._written = self._written, []
        for operation in written:
            self._finish(operation)
        for reply in replies:
            self._record_entries(reply.batch.entries)

    def _record_entries(self, entries: list[Entry]) -> None:
        for entry in entries:
            match entry:
                case data.Result():
                    if (request := self._answer(entry)) and self.observer is not None:
                        self.observer.answered(request)
                case data.Part():
                    pass
                case data.AskCatchUp():
                    self._catch_ups[entry.segment] = entry
                    self._catch_up(entry.segment)
                case data.Rejected():
                    if request := self._answer(entry):
                        self._reject(request, entry)
                case Missing(id, ranks):
                    self._note_missing(id, ranks)
                case _:
                    raise ProtocolError(f"a worker does not take {type(entry).__name__}")

    def _send(self, request: Request) -> None:
        self._requests[request.id] = request
        piece, first = request.piece, request.operations[0]
        if (link := self._routing.link(request)) is None:
            lo, hi = request.edges[0], request.edges[-1]
            del self._requests[request.id]
            gone = data.Rejected(request.id, lo, hi, UnknownKey.__name__, "it has been deleted")
            self._reject(request, gone)
            self._delivered(request)
            return
        request.is_remote = self._routing.is_remote(link)
        # A client reads only what is there.
        opened = self._opened.get(piece.segment, ())
        if link not in opened and (self._rank < FIRST_CLIENT or first.op is not None):
            self._opened[piece.segment] = (*opened, link)
            key, term = first.key, self._routing.term(piece.segment)
            offset = key.segment_offset + max(piece.offset - piece.lo, 0)
            link.notify(data.Open(*piece[:3], key.scope, key.spec, offset, key.scratch, term))
        if request.pending():
            link.enqueue(request)
            if type(request) is Request and first.key.size > CHUNK_VALUES and not request.owner:
                self._pushing[piece.segment] = request
                self._catch_up(piece.segment)
        else:
            link.notify(request.announce())
            if not (request.delivered or request.is_delivered_by_answer):  # Repeated, and all of it counted.
                self._delivered(request)

    def _withdraw(self, is_meant: Callable[[Request], bool]) -> list[Request]:
        """Take back the requests that are unanswered or undelivered, and send no more of them."""
        self._requests.has_withdrawn, links = True, self.all_links()
        queued = (_request_of(stream) for link in links for stream in link.streams())
        stranded = dict.fromkeys(filter(is_meant, (*self._requests.values(), *queued)))
        for link in links:
            link.withdraw(lambda stream: _request_of(stream) in stranded)
        return list(stranded)

    def _repeat(self, request: Request) -> None:
        old = request.id
        self._note_missing(old, ())
        if self._requests.pop(old, None):
            request.repeat(next(self._repeated_ids))
        if not request.unanswered:
            self._delivered(request)
            return
        for operation in request.operations:
            operation.request_ids = tuple(request.id if id == old else id for id in operation.request_ids)
        self._send(request)

    def _note_missing(self, id: int, ranks: tuple[int, ...]) -> None:
        for call in self._inquiries.pop(id, ()):
            call.asked -= 1
            call.missing.update(ranks)
            self._changed.append(call)

    def _catch_up(self, segment: int) -> None:
        request, asked = self._pushing.get(segment), self._catch_ups.get(segment)
        if request and asked and asked.round == request.operations[0].round:
            link = self._routing.link(request)
            # A larger gap is not just timing jitter, and closing it would delay more urgent data.
            if link and 0 < request.unsent_bytes(asked.hi) <= link.window.size_bytes / 2:
                link.enqueue(CatchUp(request, asked.hi))

    def _advance(self, key: Key) -> None:
        for place, operation in enumerate(key.queue):
            if operation.started:
                continue
            if (
                operation.call.awaits_buffers
                or operation.call.is_held
                or (place and (operation.op is not None or key.asynchronous))
            ):
                return
            operation.started = True
            self._startable.append(operation)

    def _open_requests(self, operation: Operation) -> list[Request]:
        return [self._requests[id] for id in operation.request_ids if id in self._requests]

    def promote(self, key: Key, priority: float) -> None:
        """An operation cannot overtake those before it on its key, so they inherit its priority."""
        for earlier in reversed(key.queue):
            if earlier.priority >= priority:
                return
            earlier.priority = priority
            for request in self._open_requests(earlier):
                if request.priority < priority and (link := self._routing.link(request)):
                    request.priority = priority
                    if request.pending():
                        link.enqueue(request)
                    if request.announced:
                        link.notify(data.Promote(request.id, priority))

    def _delivered(self, request: Request) -> None:
        if self._pushing.get(request.piece.segment) is request:
            del self._pushing[request.piece.segment]
        operations, request.delivered = () if request.delivered else request.operations, True
        for operation in operations:
            operation.undelivered -= 1
            if not operation.undelivered:
                operation.source = operation.encoder = None
                for call in (operation.call, *operation.watchers):
                    call.undelivered -= 1
                    if not call.undelivered:
                        self._changed.append(call)
                if operation.finished:
                    del operation.call
        if self.observer is not None:
            self.observer.delivered(request)

    def _answer(self, entry: data.Result | data.Rejected) -> Request | None:
        if (request := self._requests.answered_by(entry.id)) is None:
            return None
        request.unanswered -= entry.hi - entry.lo
        if not request.unanswered:
            del self._requests[entry.id]
            if request.is_delivered_by_answer:
                self._delivered(request)
        return request

    def _finish(self, operation: Operation) -> None:
        if operation.is_torn:
            # The servers caught the key at different rounds. Ask again, for the newest or a later one.
            operation.clock, operation.closed = max(operation.closed) + 1, ()
            operation.unreceived = operation.key.size
            self._startable.append(operation)
            return
        if operation.target is not None:
            operation.key.pulled = NO_VALUE if operation.closed else operation.round
        # A handle that the user keeps must not keep the user's buffers alive.
        operation.target = operation.fill = operation.payloads = None
        operation.finished, operation.request_ids = True, ()
        key, call = operation.key, operation.call
        if not operation.undelivered:
            del operation.call
        key.queue.remove(operation)
        if key.queue:
            self._advance(key)
        call.unfinished -= 1
        if not call.unfinished:
            if call.private and (lacking := [one.key for one in call.operations if one.found_nothing]):
                call.error = unknown_key(lacking[0].scope, lacking[0].spec.name, self._rank)
            self._changed.append(call)

    def _reject(self, request: Request, rejection: data.Rejected) -> None:
        """Fail all that is queued on the keys of a round that can never close."""
        for rejected, *_ in request.overlaps(rejection.lo, rejection.hi):
            key = rejected.key
            key.error = key.error or Fail(rejection.kind, f"{rejected}: {rejection.text}").error()
            while key.queue:
                operation = key.queue.pop(0)
                operation.finished = True
                operation.call.error, operation.call.rejection = key.error, rejection
                operation.call.dropped |= not operation.started
                self._changed.append(operation.call)


def _request_of(stream: Stream) -> Request:
    request = stream.request if isinstance(stream, CatchUp) else stream
    assert isinstance(request, Request)
    return request
