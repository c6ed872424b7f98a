"""Publishes and fetches the versions of one model, through a copy of its bytes that this process keeps.

New versions are compared with that copy, so that only changes travel. The script cannot write to it.
"""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from kvserver.core.names import in_scope, model_scope
from kvserver.core.worker.operations import Call, Key, Operation, Payloads
from kvserver.core.worker.solo_mode import ENTER_FIRST
from kvserver.deadline import Deadline
from kvserver.errors import KVStoreError, Timeout, UnknownKey
from kvserver.limits import MIB
from kvserver.wire import patches
from kvserver.wire.data import NO_ROUND, Op, Want
from kvserver.wire.dtypes import Array
from kvserver.wire.keys import Borrow, Commit, Draft, Layout, Model, Name, Piece, Renew, Scope, Version
from kvserver.wire.patches import WORD, ChangedWords, PatchHeader
from kvstore.connection.engine import Engine
from kvstore.ops.pushpull.handle import Handle
from kvstore.state.published.packing import PackedState

# Training's transfers go first.
_PRIORITY = -math.inf
# Bytes are compared in blocks that fit in the cache.
_BLOCK_BYTES = MIB
# With more changes than this share of its size, a model travels whole, and new readers then need no patch.
_PATCH_SHARE_MAX = 0.5

Changes = dict[Piece, list[ChangedWords]]


class PublishedCopy:
    def __init__(self, engine: Engine, scope: Scope, name: Name) -> None:
        self.text = f"published model {name!r}{in_scope(scope)}"
        self._engine = engine
        self._place = scope, name
        self._lock = threading.Lock()
        self._data: Array = np.empty(0, np.uint8)
        self._held: tuple[Layout, Version] | None = None
        """What `_data` holds. None while it is being changed."""

    def publish(self, state: Any, async_op: bool) -> Any:
        self._check_entered()
        packed = PackedState(state, self.text)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._lock)
            held, self._held = self._held, None
            changes = self._take(packed, held[0] if held else None)
            send = functools.partial(self._send, changes, held[1].serial if held and changes else 0)
            if not async_op:
                return send()
            # The thread may finish at once, so it must own the lock before it starts.
            locked = stack.pop_all()

        def send_and_unlock() -> int:
            with locked:
                return send()

        try:
            return Handle._of_work(self._engine, Call(self._place[0], f"the {self.text}"), send_and_unlock)
        except KVStoreError:
            locked.close()
            raise

    def restore(self, data: Array, number: int) -> None:
        self._data = data
        self._send({}, 0, number)

    @contextlib.contextmanager
    def fetched(self, newer_than: int | None, timeout_s: float | None) -> Iterator[tuple[int, Array]]:
        """Yield the newest version's number and bytes."""
        self._check_entered()
        deadline = Deadline(self._engine.waits.timeout_s if timeout_s is None else timeout_s)
        while True:
            held = self._held
            borrow = functools.partial(_borrow, self._place, newer_than, held[1].serial if held else 0)
            with self._lease(borrow, None if newer_than is None else deadline) as model, self._lock:
                if model is None:
                    raise Timeout(
                        f"no version of {self.text} after {newer_than} came in {deadline.timeout_s:g} s"
                    )
                try:
                    version = self._catch_up(model)
                except UnknownKey:
                    pass
                else:
                    yield version.number, self._data
                    return
            if deadline.has_passed:
                raise Timeout(
                    f"{self.text} changes faster than it could be fetched, for {deadline.timeout_s:g} s"
                )

    # Publishing

    def _take(self, packed: PackedState, layout: Layout | None) -> Changes:
        """Copy the new version, and return its changes. There are none if it has to travel whole."""
        if self._data.size != packed.size_bytes:
            self._data, layout = np.zeros(packed.size_bytes, np.uint8), None
        changes: Changes = {piece: [] for piece in layout.pieces} if layout else {}
        room_bytes = _PATCH_SHARE_MAX * packed.size_bytes
        for start, data in packed.parts():
            if not changes:
                self._data[start : start + data.size] = data
            for piece, own in changes.items():
                end = min(start + data.size, piece.offset + piece.hi - piece.lo)
                for lo in range(max(start, piece.offset), end, _BLOCK_BYTES):
                    hi = min(lo + _BLOCK_BYTES, end)
                    old, new = self._data[lo:hi].view(WORD), data[lo - start : hi - start].view(WORD)
                    if change := patches.update(old, new, (lo - piece.offset) // WORD.itemsize):
                        own.append(change)
                        room_bytes -= len(change.words) + len(change.gaps or b"")
            if room_bytes < 0:
                changes = {}
        return changes

    def _send(self, changes: Changes, parent: int, number: int = 0) -> int:
        with self._lease(lambda id: Draft(id, *self._place, self._data.size, parent)) as draft:
            assert draft is not None
            key, patch_bytes = _key(draft.layout), 0
            if len(draft.versions) == 1:
                _transfer(
                    self._engine, [Operation(key, _PRIORITY, Op.WRITE, source=self._data)], push_only=True
                )
            else:
                header = PatchHeader(draft.versions[-1].serial, parent, draft.versions[0].serial)
                pushes: dict[Piece, Any] = {
                    piece: patches.pack(header, own) for piece, own in changes.items()
                }
                patch_bytes = sum(map(len, pushes.values()))
                operation = Operation(key, _PRIORITY, Op.PATCH, payloads=Payloads(pushes=pushes))
                _transfer(self._engine, [operation], push_only=True)
            with contextlib.suppress(UnknownKey):
                stored: Model = self._engine.request(
                    self.text, lambda id: Commit(id, draft.id, patch_bytes, number, draft.versions[-1].serial)
                )
                self._held = stored.layout, stored.versions[-1]
                return stored.versions[-1].number
        return self._send({}, 0)  # Another publisher was faster, so these changes are to an old version.

    # Fetching

    def _catch_up(self, model: Model) -> Version:
        """Raises `UnknownKey` if the servers have dropped what it needs."""
        if self._held and self._held[1] in model.versions:
            since, data = self._held[1], self._data
        else:
            # New memory would cost a page fault for every 4 KiB. So reuse it, unless a fetch fails.
            self._held, self._data, data = None, np.empty(0, np.uint8), self._data
            if data.shape != model.layout.spec.shape:
                data = np.empty(model.layout.spec.shape, np.uint8)
            since = model.versions[-2:][0]
            _transfer(self._engine, [Operation(_key(model.layout), _PRIORITY, target=data)])
            # Versions published meanwhile may be mixed into these bytes. Applying their patches fixes that.
            model = self._engine.request(self.text, functools.partial(Renew, loan=model.id))
            if since not in model.versions:
                raise UnknownKey(self.text)
        wanted = {
            one.serial: Payloads(Want.PATCH) for one in model.versions[model.versions.index(since) + 1 :]
        }
        operations = []
        for serial, payloads in wanted.items():
            operations.append(Operation(_key(model.layout), _PRIORITY, payloads=payloads))
            operations[-1].clock = serial
        _transfer(self._engine, operations)
        self._held = None
        for payloads in wanted.values():
            for piece, patch in payloads.answers.items():
                patches.apply(patch, data[piece.offset : piece.offset + piece.hi - piece.lo])
        self._held, self._data = (model.layout, model.versions[-1]), data
        return model.versions[-1]

    # Both

    @contextlib.contextmanager
    def _lease(
        self, make: Callable[[int], Borrow | Draft], deadline: Deadline | None = None
    ) -> Iterator[Model | None]:
        """Yield the model, whose versions the servers retain during the block. None after the deadline."""
        with self._engine.core() as worker:
            call = worker.request(self.text, make)
            loan = call.request_id
        assert loan is not None
        try:
            if deadline is None:
                self._engine.wait(call)
            yield call.answer[0] if deadline is None or self._engine.poll(call, deadline.left_s) else None
        finally:
            with contextlib.suppress(KVStoreError), self._engine.core() as worker:
                worker.give_back(loan)

    def _check_entered(self) -> None:
        if self._engine.worker.solo:
            raise KVStoreError(f"{self.text} cannot be reached yet. {ENTER_FIRST}")


def read_draft(engine: Engine, layout: Layout, draft: Version, *, is_patch: bool) -> Array:
    """The bytes of a version that is about to be committed, or those of its patch for the whole model."""
    if not is_patch:
        _transfer(
            engine,
            [Operation(_key(layout), _PRIORITY, target=(data := np.empty(layout.spec.shape, np.uint8)))],
        )
        return data
    operation = Operation(_key(layout), _PRIORITY, payloads=(payloads := Payloads(Want.PATCH)))
    operation.clock = draft.serial
    _transfer(engine, [operation])
    return np.frombuffer(patches.joined({one.offset: own for one, own in payloads.answers.items()}), np.uint8)


def _transfer(engine: Engine, operations: list[Operation], push_only: bool = False) -> None:
    call = Call((), push_only=push_only, private=True)
    with engine.core() as worker:
        worker.submit(call, operations, advance_round=False)
    try:
        engine.wait(call)
    finally:
        with contextlib.suppress(KVStoreError), engine.core() as worker:
            worker.forget([operation.key for operation in operations[:1]])


def _borrow(place: tuple[Scope, Name], newer_than: int | None, held: int, id: int) -> Borrow:
    return Borrow(id, *place, newer_than, held)


def _key(layout: Layout) -> Key:
    key = Key(model_scope(0), layout._replace(initialised=True))
    key.round = NO_ROUND
    return key
