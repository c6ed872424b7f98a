"""The protocol of a worker or a client: joining, declaring keys, collective calls, leaving and failing."""

import itertools
from collections.abc import Callable, Iterable, Mapping

from kvserver.core.link.flow_control import report
from kvserver.core.names import (
    COLLECTIVES,
    gather_text,
    in_scope,
    key_text,
    mismatch_text,
    rank_text,
    ranks_of,
    unknown_key,
)
from kvserver.core.shard.contents.updates import Updates
from kvserver.core.worker.host.sums import HostSums, Outgoing
from kvserver.core.worker.operations import Call, FlatArray, Key, Operation, Payloads
from kvserver.core.worker.owners import End
from kvserver.core.worker.recent_answers import RecentAnswers
from kvserver.core.worker.replies import Reply
from kvserver.core.worker.solo_mode import InitialValues, SoloMode
from kvserver.core.worker.step_hold import StepHold
from kvserver.core.worker.transfers import Transfers
from kvserver.errors import KVStoreError, Mismatch, ProtocolError, WorkerLost
from kvserver.limits import CALLS_MAX
from kvserver.wire import control
from kvserver.wire.control import Control, Fail, Gather, Report
from kvserver.wire.data import LAST_CLOSED, NO_ROUND, Batch, Op
from kvserver.wire.keys import (
    Declare,
    Discard,
    Done,
    Free,
    GiveBack,
    Intent,
    KeyRequest,
    Layout,
    Listed,
    Model,
    Name,
    Placed,
    Release,
    Scope,
    Spec,
)
from kvserver.wire.persistence import HoldStep, WriterRequest, WriterTask
from kvserver.wire.replicas import CanResend, Placement, ShardsGone, Unreachable

Request = KeyRequest | Gather | control.Step | control.Resume | control.SyncBarrier | WriterRequest

_BOUNDARY = "the next step boundary"


class Worker:
    def __init__(self, hello: control.JoinWorker, updates: Updates) -> None:
        self.start: control.Start | None = None
        self.roster = control.Roster(0, 0, 0, 0, ())
        """This worker's rank and the job's members. In an elastic job they change at step boundaries."""
        self.solo: SoloMode | None = None
        """Set while this worker is outside its elastic job: before it has entered, and after it withdraws."""
        self.error: KVStoreError | None = None
        """Once set, every call fails with it."""
        self.disconnected = False
        """The coordinator has sent its final message, or is gone, so the connections can be closed."""
        self.keys: dict[Scope, dict[Name, Key]] = {}
        self.calls: dict[Call, None] = {}
        """The calls that are not done, or have failed, in order of issue."""
        self.buffer_bytes = 0
        self.joining = Call((), "the coordinator")
        self.joining.unfinished = 1
        self._changed: list[Call] = []
        self.transfers = Transfers(self._changed)
        self.host = HostSums(self.transfers, updates)
        self._ids = itertools.count()
        self._asked: dict[int, tuple[Call, InitialValues, Request]] = {}
        self._outbox: list[Control] = [hello]
        self._activity = 0
        self._write_error: KVStoreError | None = None
        self._left = False
        self._leaving: Call | None = None
        """Set if this worker's pushes are safe only once it has been let go."""
        self._owes_leave = False
        self._recent_answers: RecentAnswers | None = None
        self._step_hold: StepHold | None = None
        """Set in a job whose store has a data directory."""
        self._gone_shards: set[int] = set()
        self._entered = False
        self.stopping = False
        """The worker has been told to save and stop. A signal handler may set this."""
        self.syncs_announced: dict[Scope, int] = {}
        self.boundary_wanted = False
        """A worker has gone or waits to enter. Only workers that announce syncs are told."""
        self._releasing: dict[Scope, list[Key]] = {}
        self._asynchronous = hello.asynchronous
        self.is_client = hello.role is not control.Role.WORKER
        self.is_scratch: Callable[[Scope], bool] = lambda _: False
        self.discard_model: Callable[[tuple[Scope, Name]], object] = lambda _: None
        """It is called with the place of a published model that has been deleted."""

    @property
    def rank(self) -> int:
        return self.roster.rank

    @property
    def elastic(self) -> bool:
        return self.start is not None and self.start.elastic

    def members(self, scope: Scope) -> tuple[int, ...]:
        """By their rank in a scope, the numbers of the workers that take part in it."""
        return ranks_of(scope) or self.roster.members

    def rank_in(self, scope: Scope) -> int:
        """-1 if this worker is not among the scope's ranks."""
        if self.is_client or not (ranks := ranks_of(scope)):
            return self.rank
        return ranks.index(self.rank) if self.rank in ranks else -1

    def offers_values(self, scope: Scope) -> bool:
        """Whether this worker sends its value in an `init` or a `broadcast`, since it may be the one used."""
        return self.rank_in(scope) == 0 or self.elastic

    @property
    def waits_on_time(self) -> bool:
        return self.error is None and (self.transfers.waits_on_time or self.host.waits_on_time)

    def check(self) -> None:
        if self.error is not None:
            raise Fail.of(self.error).error()

    # What the user asks for

    def declare(
        self,
        scope: Scope,
        intent: Intent,
        specs: list[Spec],
        values: InitialValues | None = None,
        whole: bool = False,
    ) -> Call:
        """Ask where keys are placed. When the call is done they are in `keys`, and their `init` is stored.

        For an `init`, a worker that `offers_values` passes the initial `values`, by name.
        """
        if intent is not Intent.LOOK_UP:
            self._require_member(scope)
        what = "init" if intent is Intent.INIT else "the place"
        call = Call(scope, f"{what} of {key_text(scope, specs[0].name)}")
        if self.solo:
            self.check()
            self.solo.declare(scope, self.rank, specs, values or {})
        else:
            scratch = scope[-1:] == (COLLECTIVES,) or self.is_scratch(scope)
            self._ask(call, Declare(next(self._ids), scope, intent, tuple(specs), scratch, whole), values)
        return call

    def release(self, outer: Scope) -> None:
        """Release a scope and its inner scopes for good. The coordinator is told once their transfers end."""
        inner = [scope for scope in self.keys if scope[: len(outer)] == outer]
        keys = [key for scope in inner for key in self.keys.pop(scope).values()]
        if self.solo:
            self.solo.discard(keys)
        elif keys and not self._left and self.error is None:
            self._releasing[outer] = keys
            if self._step_hold:
                self._step_hold.order.forget(keys)
            self._finish_releases()

    def forget(self, keys: list[Key]) -> None:
        """Drop the records of keys that are being deleted, and have no transfers under way."""
        if self.solo:
            self.solo.discard(keys)
        if self._step_hold:
            self._step_hold.order.forget(keys)
        for key in keys:
            self.keys.get(key.scope, {}).pop(key.spec.name, None)
            self.transfers.forget(piece.segment for piece in key.pieces)

    def request(self, text: str, make: Callable[[int], Request]) -> Call:
        """Send the coordinator `make(id)`. The call's `answer` will hold its reply."""
        call = Call((), text, private=True)
        self._ask(call, make(next(self._ids)))
        return call

    def give_back(self, loan: int) -> None:
        self._outbox.append(GiveBack(loan))

    def begin(self, call: Call) -> None:
        """Track a call that another thread carries out, until `end`."""
        self._open(call)
        call.unfinished = call.undelivered = 1

    def end(self, call: Call, error: KVStoreError | None) -> None:
        call.unfinished = call.undelivered = 0
        call.error = call.error or error
        self._changed.append(call)

    def gather(
        self,
        call: Call,
        channel: str,
        signature: str = "",
        payload: bytes = b"",
        drop_after_s: float | None = None,
    ) -> None:
        """Add a collective step to `call`. Its `answer` will be every rank's payload: None for a lost one."""
        self._require_member(call.scope)
        request = Gather(next(self._ids), call.scope, channel, signature, payload, drop_after_s)
        call.text = gather_text(request)
        if self.solo:
            self.check()
            call.answer = (payload,) * len(self.roster.members)
        else:
            self._ask(call, request)

    def announce_sync(self, scope: Scope, number: int) -> None:
        self._outbox.append(control.AnnounceSync(scope, number))

    def note_step_end(self) -> None:
        """The script has said so itself."""
        if self._step_hold:
            self._step_hold.note_step_end()

    def step(self) -> Call:
        """Reach a step boundary of an elastic job. When the call is done, `roster` is the new one."""
        call = Call((), _BOUNDARY)
        self._ask(call, control.Step(next(self._ids)))
        return call

    def resume(self) -> Call:
        """Admit the newcomers in `roster`. The call's `answer` will be their numbers. No round may be open.

        Afterwards a newcomer knows the job's keys, and takes part in the calls that follow.
        """
        known = [] if self.solo else [key for keys in self.keys.values() for key in keys.values()]
        keys = tuple(
            control.KeyState(key.scope, Layout(key.spec, key.initialised, key.pieces, key.scratch), key.round)
            for key in known
        )
        call = Call((), "the step in which newcomers enter")
        self._ask(call, control.Resume(next(self._ids), keys))
        return call

    def set_solo(self, alone: bool) -> list[Key]:
        """Begin or end `SoloMode`. Return the keys that existed only in the previous solo mode."""
        solo_keys = self.solo.forget() if self.solo else []
        self.solo = SoloMode(self.keys) if alone else None
        return solo_keys

    def submit(self, call: Call, operations: list[Operation], advance_round: bool = True) -> None:
        """Queue operations, or raise and queue none."""
        self._require_member(call.scope)
        for operation in operations:
            key = operation.key
            if key.error is not None:
                self.fail(key.error)
            elif operation.op is None and not key.has_value:
                raise unknown_key(key.scope, key.spec.name, self.rank)
        if self.solo and self.solo.covers(operations):
            self.check()
            self.solo.perform(call, operations)
            return
        call.private |= self.is_client
        self._open(call)
        self.buffer_bytes += call.buffer_bytes
        if self._step_hold:
            self._step_hold.note_call(call, operations)
        self.transfers.submit(call, operations, advance_round)
        self._changed.append(call)

    def flush(self, rounds: Mapping[Key, int] | None = None) -> Call:
        """Return a call that is done when the started pushes, and those up to `rounds`, have been delivered.

        It leaves out other queued pushes. They may wait for an earlier round that another worker has yet to
        push, and that worker may be waiting for this one.
        """
        flush = Call((), "earlier pushes to arrive", push_only=True)
        for operation in self._undelivered():
            key = operation.key
            if operation.started or key.asynchronous or operation.round <= (rounds or {}).get(key, -1):
                operation.watchers += (flush,)
                flush.undelivered += 1
        self._open(flush)
        self._changed.append(flush)
        return flush

    def held_back(self, scope: Scope) -> list[Key]:
        """The keys with pushes that have not started, and whose rounds need only the workers of a scope."""
        keys = {one.key: None for one in self._undelivered() if not (one.started or one.key.asynchronous)}
        return [key for key in keys if set(self.members(key.scope)) <= set(self.members(scope))]

    def _undelivered(self) -> list[Operation]:
        shared = [call for call in self.calls if not call.private]
        return [one for call in shared for one in call.operations if one.undelivered and not one.finished]

    def inquire(self, call: Call) -> None:
        """Ask which ranks a call waits for. `call.missing` is complete when `call.asked` is back at 0."""
        call.asked, call.missing = 0, set()
        if call.request_id is None:
            self.transfers.inquire(call)
        else:
            call.asked = 1
            self._outbox.append(control.AskMissing(call.request_id))

    def leave(self) -> Call:
        """When the call is done, the job no longer needs this process."""
        call = self._leaving or Call((), "its last rounds to close" + " and be saved" * bool(self._step_hold))
        if self._left:
            return call
        self._left = self._owes_leave = True
        self.host.close()
        may_be_needed = self.transfers.resends or self.host.members or self._step_hold
        if may_be_needed and not (self.is_client or self.disconnected):
            self._open(call)
            self._leaving, call.unfinished = call, 1
        return call

    def report_unreachable(self, shard: int, error: KVStoreError) -> None:
        self._outbox.append(Unreachable(shard, Fail.of(error).text))

    def rejoin(self) -> list[Control]:
        """What to send first to a coordinator that has been started again."""
        assert self._recent_answers is not None
        if self._step_hold:
            self._step_hold.request(0)
        self.drain_control()
        requests = (request for *_, request in self._asked.values())
        return self._recent_answers.rejoin(
            [*requests, ShardsGone(tuple(self._gone_shards))], entered=self._entered
        )

    @property
    def can_rejoin(self) -> bool:
        return self._recent_answers is not None

    def report_error(self, error: KVStoreError) -> None:
        """Report an error that may only be a symptom of another. The coordinator replies with the cause."""
        self._outbox.append(Fail.of(error))

    def fail(self, error: KVStoreError) -> None:
        """Fail all unfinished calls with `error`, and report it to the coordinator, which may end the job."""
        if self.error is None:
            self.report_error(error)
            self.error = error
            for call in (self.joining, *self.calls):
                if not call.done:
                    call.error, call.dropped = error, True
                self._changed.append(call)

    def disconnect(self, error: KVStoreError | None) -> None:
        is_affected = self._owes_leave or not self._left or self._step_hold
        if error is not None and not self.disconnected and is_affected:
            self.fail(error)
        if self._leaving:
            self.end(self._leaving, None)
        self.disconnected = True
        self._outbox.clear()

    # Called by the driver

    def receive_control(self, message: Control) -> None:
        """Take any message from the coordinator but `Probe`, which the driver answers through `report`."""
        self._activity += 1
        if self._recent_answers:
            self._recent_answers.note_received(message)
        match message:
            case control.Pending(text):
                self.joining.text = text
                for call, *_ in self._asked.values():
                    if call.text.startswith(_BOUNDARY):
                        call.text = f"{_BOUNDARY} and {text}"
            case control.Start():
                self.start, self._entered = message, not message.late
                self._recent_answers = RecentAnswers() if message.replicated else None
                self._step_hold = StepHold(self.transfers.resume) if message.durable else None
                rank = message.workers - 1 if message.late else message.rank
                self.roster = control.Roster(0, rank, message.local_rank, 0, tuple(range(message.workers)))
                self.set_solo(message.late)
                self.transfers.connect(message)
                self.host.regroup(0, message.neighbours, elastic=message.elastic)
                self.joining.unfinished = 0
                self._changed.append(self.joining)
            case Placed(id, layouts):
                self._learn(*self._asked[id][:2], layouts)
                self._answered(id)
            case control.Gathered(id, senders, payloads):
                by_sender = dict(zip(senders, payloads, strict=True))
                call = self._answered(id)
                call.answer = tuple(map(by_sender.get, self.members(call.scope)))
            case Listed() | Done() | Model() | control.SyncBarrierDone():
                self._answered(message.id).answer = (message,)
            case control.Roster():
                self.roster, self.boundary_wanted = message, False
                if not message.has_newcomers:
                    self.host.regroup(message.generation, message.neighbours, elastic=True)
                self._answered(message.id)
            case control.SyncAnnounced(scope, number):
                self.syncs_announced[scope] = max(number, self.syncs_announced.get(scope, 0))
            case Discard(scope, name):
                self.discard_model((scope, name))
            case control.BoundaryWanted():
                self.boundary_wanted = True
            case control.Resumed(id, newcomers, keys):
                self._entered = True
                self._adopt(keys)
                self.host.regroup(self.roster.generation, self.roster.neighbours, elastic=True)
                self._answered(id).answer = newcomers
            case control.Refused(id, kind, text):
                call = self._answered(id)
                call.error = Fail(kind, text).error()
                self.calls.pop(call, None)
            case control.Missing(id, ranks):
                if id in self._asked:
                    call = self._asked[id][0]
                    call.asked, call.missing = 0, set(ranks)
                    self._changed.append(call)
            case Placement():
                if self.error is None:
                    self.transfers.place(message)
            case control.Left(number):
                self.host.note_gone(number)
            case Free(segments):
                self.host.free(message)
                self.transfers.forget(segments)
            case control.Confirm(serial):
                self._outbox.append(control.Confirmed(serial))
            case ShardsGone(numbers):
                self._gone_shards.update(numbers)
            case HoldStep(serial) if self._step_hold:
                self._step_hold.request(serial)
            case _ if isinstance(message, WriterTask):
                self._answered(message.id).answer = (message,)
            case control.Stop():
                self.disconnect(None)
            case Fail():
                self.disconnect(message.error())
            case _:
                self.fail(ProtocolError(f"a worker does not take {type(message).__name__}"))

    def report(
        self,
        waits: Iterable[Call],
        all_threads_wait: bool,
        complete: Callable[[Report], Report] = lambda answer: answer,
    ) -> None:
        """Answer a probe. `waits` are the calls in which the user's threads are blocked.

        `complete` fills in the fields that need a clock or a system call.
        """
        waits = list(waits)
        if self._recent_answers:
            self._recent_answers.note_probe()
        if self._step_hold:
            self._step_hold.note_probe()
        busy = self.transfers.has_work or any(call.awaits_buffers or call.is_held for call in self.calls)
        within_host = report([*self.transfers.to_owners.values(), *self.host.links()], not self.host.has_work)
        blocked = all_threads_wait and within_host.idle and not busy
        waiting = " and ".join(map(str, waits))
        answer = report(
            self.transfers.links.values(), blocked, self._activity + within_host.activity, waiting
        )
        answer = answer._replace(round=self.transfers.round, stopping=self.stopping, leaving=self._owes_leave)
        self._outbox.append(complete(answer._replace(awaited=self.host.awaited())))

    def write(self, replies: list[Reply]) -> None:
        """This and the next three methods wrap those of `Transfers`. This and `load` need no lock."""
        # After a failure the user owns the target buffers again, so nothing may be written to them.
        if self.error is None:
            try:
                self.transfers.write(replies)
            except KVStoreError as error:
                self._write_error = error

    def record_replies(self, replies: list[Reply]) -> None:
        if self._write_error is not None:
            self.fail(self._write_error)
        if self.error is None:
            try:
                self.transfers.record_replies(replies)
            except KVStoreError as error:
                self.fail(error)
            # If a round cannot close because a worker left, only the calls that wait for it fail.
            for call in self._changed:
                if call.rejection and call.error and not (call.private or isinstance(call.error, WorkerLost)):
                    self.fail(call.error)
                    break

    def schedule(self, now_s: float) -> list[tuple[int | End, Batch]]:
        if self.error:
            return []
        self.host.advance()
        return self.transfers.schedule(now_s)

    def load(self) -> None:
        self.transfers.load()

    def sum_on_host(self, now_s: float) -> list[Outgoing]:
        """Call it last in a cycle, without the lock. While `has_sums_to_send`, begin another at once."""
        return [] if self.error else self.host.drain(now_s)

    @property
    def has_sums_to_send(self) -> bool:
        return self.error is None and self.host.has_work

    def drain_control(self) -> list[Control]:
        if self._releasing and not self._left:
            self._finish_releases()
        if self._step_hold and (held := self._step_hold.take_report()):
            self._outbox.append(held)
        if self.transfers.has_begun_buffering() and (self._leaving or not self._left):
            self._outbox.append(CanResend())
        if self._owes_leave and not (self._leaving and self._is_needed()):
            self._owes_leave = False
            self._outbox.append(control.Leave())
        messages, self._outbox = self._outbox, []
        if self._recent_answers:
            for message in messages:
                self._recent_answers.note_sent(message)
        return messages

    def drain_changes(self) -> list[Call]:
        """The calls that may have become done or finished, or whose inquiry has been answered."""
        changed = self._changed.copy()
        self._changed.clear()
        self.host.note_changes(changed)
        for call in changed:
            if call.done:
                self.buffer_bytes -= call.buffer_bytes
                call.buffer_bytes = 0
                if call.private or not call.failed:
                    self.calls.pop(call, None)
        return changed

    def _is_needed(self) -> bool:
        """Whether this worker may have a push to repeat, or a result to pass to a neighbour."""
        is_repeating = self.host.members and not all(link.idle for link in self.transfers.links.values())
        return self.transfers.holds_pushes or self.host.is_active or bool(is_repeating)

    def _finish_releases(self) -> None:
        for scope, keys in list(self._releasing.items()):
            segments = {piece.segment for key in keys for piece in key.pieces}
            if not any(key.queue for key in keys) and not self.transfers.is_pushing(segments):
                del self._releasing[scope]
                self.transfers.forget(segments)
                self._outbox.append(Release(scope))

    def _require_member(self, scope: Scope) -> None:
        if self.rank_in(scope) < 0:
            raise Mismatch(f"rank {self.rank} made a call{in_scope(scope)}, but is not among its ranks")

    def _open(self, call: Call) -> None:
        self.check()
        if len(self.calls) >= CALLS_MAX:
            raise KVStoreError(f"{rank_text(self.rank)} has {CALLS_MAX:,} unfinished calls. Wait for some.")
        self._activity += 1
        self.calls[call] = None

    def _ask(self, call: Call, request: Request, values: InitialValues | None = None) -> None:
        self._open(call)
        call.request_id = request.id
        call.unfinished += 1
        self._asked[request.id] = (call, values or {}, request)
        self._outbox.append(request)

    def _learn(self, call: Call, values: InitialValues, layouts: tuple[Layout, ...]) -> None:
        keys = self.keys.setdefault(call.scope, {})
        asynchronous = self._asynchronous and call.scope[-1:] != (COLLECTIVES,)
        inits, offers = [], self.offers_values(call.scope)
        for layout in layouts:
            name = layout.spec.name
            if name not in keys:
                key = keys[name] = Key(call.scope, layout, asynchronous)
                if self.is_client:
                    key.initialised, key.round = True, LAST_CLOSED
                elif self.rank_in(call.scope) < 0:  # It saves and loads the key, for an outer scope.
                    key.initialised, key.round = True, NO_ROUND
                elif key.initialised and not layout.inherited and offers and name in values:
                    inits.append(_first_push(key, values[name]))
                elif key.initialised:
                    inits.append(Operation(key, 0))
        self.transfers.submit(call, inits, advance_round=False)

    def _adopt(self, states: tuple[control.KeyState, ...]) -> None:
        solo_keys = {(key.scope, key.spec.name): key for key in self.set_solo(False)}
        for scope, layout, round in states:
            key = self.keys.setdefault(scope, {})[layout.spec.name] = Key(scope, layout)
            key.round = round
            if own := solo_keys.get((scope, key.spec.name)):
                key.place = own.place
                if own.spec != key.spec._replace(sparse=own.spec.sparse):
                    # Only this worker is at fault, so report it as lost: the job goes on without it.
                    text = mismatch_text(scope, self.rank, key.spec, own.spec)
                    self.report_error(WorkerLost(f"a newcomer differs from the job: {text}"))
                    self.fail(Mismatch(text))

    def _answered(self, id: int) -> Call:
        call, *_ = self._asked.pop(id)
        call.request_id = None
        call.unfinished -= 1
        self._changed.append(call)
        return call


def _first_push(key: Key, value: FlatArray | bytes | None) -> Operation:
    if isinstance(value, bytes):
        return Operation(key, 0, Op.SEED, payloads=Payloads(pushes=dict.fromkeys(key.pieces, value)))
    return Operation(key, 0, Op.BROADCAST, source=value)
