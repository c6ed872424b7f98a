"""A worker's records: keys, the operations queued on them, and the calls that those belong to."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from kvserver.core.error_feedback import Encoder, Residuals
from kvserver.core.names import key_text
from kvserver.core.worker.owners import Shares
from kvserver.errors import KVStoreError
from kvserver.wire.data import INIT_ROUND, LAST_CLOSED, NO_ROUND, NO_VALUE, Op, Rejected, Want
from kvserver.wire.dtypes import Array, Buffer, dtype_named
from kvserver.wire.keys import Layout, Piece, Scope, Spec


class Copies(Protocol):
    """The copies between one accelerator and the host."""

    def start(self) -> None:
        """Let the copies run while this thread goes on."""

    def wait(self) -> None:
        """Block until the copies that this thread has started are complete."""


class DeviceArray(Protocol):
    """A flat array on an accelerator. Reads and writes only start a copy, which `copies` can wait for."""

    @property
    def copies(self) -> Copies: ...

    def __getitem__(self, where: slice) -> Array: ...

    def __setitem__(self, where: slice, values: Array) -> None:
        """`values` may be reused at once."""

    def high_halves(self, lo: int, hi: int) -> Array | None:
        """As `self[lo:hi]`, for the high 16 bits of each value. None unless all low ones are zero."""


FlatArray = Array | DeviceArray


def read_range(memory: FlatArray, lo: int, hi: int) -> Array:
    """Return a copy of the values, waiting for the accelerator if necessary."""
    values = memory[lo:hi]
    if not isinstance(memory, np.ndarray):
        memory.copies.wait()
    return values.copy()


def write_all(memory: FlatArray, values: Array) -> None:
    memory[0 : values.size] = values
    if not isinstance(memory, np.ndarray):
        memory.copies.wait()


class Key:
    __slots__ = (
        "asynchronous", "clock", "dtype", "error", "inherited", "initialised", "limits", "loaded", "pieces",
        "place", "pulled", "queue", "residuals", "round", "scope", "scratch", "segment_offset", "shares",
        "size", "spec",
    )  # fmt: skip

    def __init__(self, scope: Scope, layout: Layout, asynchronous: bool = False) -> None:
        self.scope = scope
        self.spec = layout.spec
        self.dtype = dtype_named(layout.spec.dtype)
        self.size = sum(piece.hi - piece.lo for piece in layout.pieces)
        self.pieces = layout.pieces
        self.initialised = layout.initialised
        self.inherited = layout.inherited
        self.scratch = layout.scratch
        self.asynchronous = asynchronous
        self.round = INIT_ROUND
        """The round of this worker's latest push."""
        self.pulled = NO_VALUE
        """The round of the last pull into a tensor, unless parts of that came from later rounds."""
        self.loaded = NO_VALUE
        """The round that ended the last load of a checkpoint, which may have changed any value."""
        self.clock = 0
        """How many asynchronous pushes this worker has made."""
        self.queue: list[Operation] = []
        """Unfinished operations in order of issue. Their priorities never rise from front to back."""
        self.error: KVStoreError | None = None
        """Set once a round of this key can never close."""
        self.place: object = None
        """For the client: where the user keeps this key's tensors."""
        self.limits: tuple[float, ...] = ()
        """For the client: the limits that this worker has last given a hashed table."""
        self.residuals: Residuals | None = None
        """The residuals of its scope, while its pushes are compressed."""
        self.shares: Shares | None = None
        """Set if the host's workers sum its latest round."""
        self.segment_offset = 0
        """If it is a `part`: where its segment begins in the real key."""

    @classmethod
    def part(cls, scope: Scope, spec: Spec, piece: Piece, round: int) -> "Key":
        """A temporary key for one range of a real key. Its one operation is not ordered with any other."""
        key = cls(scope, Layout(spec, True, (piece,)))
        key.round = round
        return key

    @property
    def has_value(self) -> bool:
        return self.initialised or self.round > INIT_ROUND or self.clock > 0

    def __str__(self) -> str:
        return key_text(self.scope, self.spec.name)


@dataclass(slots=True)
class Payloads:
    """An operation's payloads that are only usable whole, by piece."""

    want: Want = Want.NOTICE
    pushes: dict[Piece, Buffer] = field(default_factory=dict)
    ids: dict[Piece, Buffer] = field(default_factory=dict)
    answers: dict[Piece, Buffer] = field(default_factory=dict)


class Operation:
    """A push, a pull, or both, of one key."""

    __slots__ = (
        "adds", "call", "clock", "closed", "encoder", "fill", "finished", "has_data", "key", "op", "outcomes",
        "payloads", "priority", "ranks", "request_ids", "round", "rule", "scale", "shares", "source",
        "started", "target", "total_weight", "undelivered", "unreceived", "watchers", "weight",
    )  # fmt: skip

    call: "Call"
    """Deleted once the operation is finished and delivered, so that no reference cycle is left to collect."""
    round: int

    def __init__(
        self,
        key: Key,
        priority: float,
        op: Op | None = None,
        weight: float = 1.0,
        source: FlatArray | None = None,
        target: FlatArray | None = None,
        fill: Callable[[], None] | None = None,
        payloads: Payloads | None = None,
        rule: bytes = b"",
    ) -> None:
        """Without `op` it only pulls. `source` and `target` are flat. `fill` runs after the last reply."""
        self.key = key
        self.priority = priority
        self.op = op
        self.weight = self.scale = weight
        self.source = source
        self.target = target
        self.fill = fill
        self.payloads = payloads
        self.rule = rule
        self.encoder: Encoder | None = None
        self.shares: Shares | None = None
        """Set if it goes to the owners on this host, and not to the servers."""
        self.ranks: tuple[int, ...] = ()
        """If it is a host's sum: whose pushes it has."""
        self.adds = False
        """`target` holds the values of the round before, so a compressed reply is their change."""
        self.clock = 0
        self.started = False
        self.finished = False
        self.request_ids: tuple[int, ...] = ()
        self.undelivered = 0 if op is None else len(key.pieces)
        self.unreceived = key.size
        self.watchers: tuple[Call, ...] = ()
        """Barriers that wait for this push to be delivered."""
        self.total_weight = math.inf
        self.has_data = True
        self.outcomes: list[tuple[int, int, float, bool]] | None = None
        """If it is a list, as for a host's sum of several keys: each part's range, weight and `has_data`."""
        self.closed: tuple[int, ...] = ()
        """The rounds other than `round` that parts of the reply came from: for a client, or if late."""

    @property
    def found_nothing(self) -> bool:
        return NO_VALUE in self.closed

    @property
    def is_torn(self) -> bool:
        """Whether a client's pull has caught parts of the key at different rounds."""
        return len(self.closed) > 1 and self.round == LAST_CLOSED

    def __str__(self) -> str:
        if self.round == NO_ROUND and self.clock:
            return f"push {self.clock} of {self.key}"
        if self.round in (NO_ROUND, LAST_CLOSED):
            return str(self.key)
        return f"init of {self.key}" if self.round == INIT_ROUND else f"round {self.round} of {self.key}"


class Call:
    """What a user waits for: some operations, an answer from the coordinator, or both."""

    __slots__ = (
        "__weakref__", "answer", "asked", "awaits_buffers", "buffer_bytes", "dropped", "error", "is_blocking",
        "is_held", "missing", "operations", "private", "push_only", "rejection", "request_id", "scope",
        "text", "undelivered", "unfinished",
    )  # fmt: skip

    def __init__(self, scope: Scope, text: str = "", push_only: bool = False, private: bool = False) -> None:
        self.private = private
        """No other worker takes part. So its failure is only its own, and nothing else waits for it."""
        self.scope = scope
        self.text = text
        self.push_only = push_only
        self.is_blocking = False
        """The caller does nothing until all its operations have finished."""
        self.operations: list[Operation] = []
        self.awaits_buffers = False
        """The buffers are not ready yet. The operations stay queued in order until `Transfers.release`."""
        self.is_held = False
        """They stay queued likewise while a persistent store freezes its keys, until `Transfers.resume`."""
        self.buffer_bytes = 0
        self.undelivered = 0
        self.unfinished = 0
        self.request_id: int | None = None
        self.answer: tuple[Any, ...] = ()
        self.error: KVStoreError | None = None
        self.rejection: Rejected | None = None
        self.dropped = False
        """Some of its pushes will never be delivered."""
        self.asked = 0
        self.missing: set[int] = set()
        """The ranks that it waits for, as far as `Worker.inquire` has found out."""

    @property
    def is_finished(self) -> bool:
        """Whether its rounds have closed, or it has failed."""
        return self.error is not None or not self.unfinished

    @property
    def done(self) -> bool:
        """Whether the caller may reuse its buffers. A push-only call does not wait for its round to close."""
        return (self.dropped or not self.undelivered) if self.push_only else self.is_finished

    @property
    def failed(self) -> bool:
        return self.dropped if self.push_only else self.error is not None

    def __str__(self) -> str:
        waiting = [operation for operation in self.operations if not operation.finished]
        if not waiting:
            return self.text
        return str(waiting[0]) + (f" and {len(waiting) - 1} more keys" if len(waiting) > 1 else "")
