"""Messages between a worker and a server. Each is a `Batch` of entries.

Servers store values in segments, which are flat arrays, and entries refer to a range `lo:hi` of one. A
worker's request is one `Pull` and, if it sends values, one or more `Push` slices sized for its link. The
request is complete when `Result` and `Rejected` entries have covered its range. One with a negative id is
repeated after its segment has moved or its owner has hung up, and may have been dealt with before.

Between servers, a primary sends each `Change` of a segment to its replicas, which answer with `Applied`.
"""

from enum import IntEnum
from typing import NamedTuple

from kvserver.wire.codecs import Coding
from kvserver.wire.control import AskMissing, Missing
from kvserver.wire.dtypes import Buffer, Sealed
from kvserver.wire.keys import Scope, Spec


class Op(IntEnum):
    SUM = 0
    MEAN = 1
    MAX = 2
    MIN = 3
    BROADCAST = 4
    SEED = 5
    """Fills a table with random values, or gives a hashed table its `Hashing`."""
    LOAD = 6
    """Writes pages, outside any round."""
    WRITE = 7
    """Writes the bytes of a published model."""
    PATCH = 8
    """Stores a published model's changes."""


class Want(IntEnum):
    NOTICE = 0
    VALUES = 1
    ROWS = 2
    """The rows whose ids are in the pull's `data`."""
    TOUCHED_ROWS = 3
    PATCH = 4
    """The patch whose serial is the pull's `clock`."""
    CHANGES = 5
    """As `VALUES`, from one who has the round before. A compressed `Result` is then to be added to that."""
    CHANGED_ROWS = 6
    """As `ROWS`, without those that the round has left as they were."""
    ROW_COUNT = 7
    SCAN = 8
    """The pull's `data` is a `ScanRequest`, and the reply is pages."""


TABLE_WANTS = frozenset({Want.ROWS, Want.TOUCHED_ROWS, Want.CHANGED_ROWS, Want.ROW_COUNT})


INIT_ROUND = 0
"""The round that `init` fills. It needs rank 0 alone; a worker's k-th push belongs to round k."""
NO_ROUND = -2
"""Used to read and write state, and in `dist_async`, which uses `clock`: a worker's count of its pushes."""
LAST_CLOSED = -3
"""A client's pull: of the first moment when all of its range has closed one round, `clock` - 1 or later."""
NO_VALUE = -1
"""The round that a range has closed before it has a value."""


class Open(NamedTuple):
    """Precedes a worker's first use of a segment."""

    server: int
    segment: int
    size: int
    scope: Scope
    key: Spec
    """The key that the segment is a piece of or, for a page, any of those on it."""
    offset: int
    scratch: bool = False
    term: int = 0
    """It is sent again in each `ReplicaSet.term`. To a replica, this is that replica's serial."""


class Part(NamedTuple):
    """The start of a payload that cannot be split by range. The next entry with this id has the rest."""

    id: int
    data: Buffer


class Pull(NamedTuple):
    """Asks for a round's result. The reply comes once the round has finished."""

    id: int
    segment: int
    lo: int
    hi: int
    round: int
    clock: int
    priority: float
    want: Want
    data: Buffer | None


class Push(NamedTuple):
    id: int
    segment: int
    lo: int
    hi: int
    round: int
    clock: int
    priority: float
    op: Op
    rule: bytes
    weight: float
    scale: float
    """What to multiply the data by: the weight, unless a host's sum has that already."""
    fresh: bool
    """The sender has dropped its residual, and the receiver is to drop its own."""
    ranks: tuple[int, ...]
    """If it is a host's sum: whose pushes it has. Otherwise it is the sender's alone."""
    coding: Coding
    """The encoding of `data`. Pushes to an owner on the host are raw, whatever the rule says."""
    data: Buffer | None


class Promote(NamedTuple):
    id: int
    priority: float


class AskCatchUp(NamedTuple):
    """Asks a worker to catch up: another pushed this round up to `hi`, then moved to a more urgent key."""

    segment: int
    round: int
    hi: int


class Result(NamedTuple):
    id: int
    lo: int
    hi: int
    round: int
    weight: float
    has_data: bool
    """Whether anyone sent data in the round."""
    coding: Coding
    data: Buffer | Sealed | None


class Rejected(NamedTuple):
    """The request failed, because its round can never finish."""

    id: int
    lo: int
    hi: int
    kind: str
    text: str


class ChangeKind(IntEnum):
    CLOSE = 0
    """Closes a round. Its data is the round's total, unless nobody had any."""
    ADD = 1
    """A push of `dist_async`. Its `round` is the clock."""
    WRITE = 2
    """A push outside any round, with its own payload."""
    CONTENTS = 3
    """For a new replica: a page of what the segment held when that was begun. So are the last three kinds."""
    FILLED = 4
    """There are no more pages."""
    MISSED = 5
    """The round is about to close on a quorum. Its data has a bit for each rank that has not pushed."""
    LATE = 6
    """The push of `rank` to such a round. If it has data, that counts towards the open round."""
    ROUNDS = 7
    CLOCKS = 8
    UNDO = 9


class Change(NamedTuple):
    id: int
    """The replica's serial."""
    segment: int
    kind: ChangeKind
    lo: int = 0
    hi: int = 0
    round: int = 0
    rank: int = 0
    op: Op = Op.SUM
    rule: bytes = b""
    weight: float = 0.0
    fresh: bool = False
    scale: float = 1.0
    dtype: str = ""
    data: Buffer | None = None


class Applied(NamedTuple):
    """How many changes a replica has applied, not counting pages. The first, with 0, asks for them."""

    segment: int
    serial: int
    changes: int


Carrier = Part | Pull | Push | Result | Change
"""The entries whose last field is a payload."""
CARRIERS = (Result, Push, Pull, Part, Change)
"""The same, for `isinstance`."""
Entry = Carrier | Open | Promote | AskMissing | Missing | AskCatchUp | Rejected | Applied


class Packing(IntEnum):
    """What one end of a link wants. It is off if either says so, and otherwise as the keener one wants."""

    OFF = 0
    WHERE_IT_PAYS = 1
    ALWAYS = 2


class Batch(NamedTuple):
    acknowledged: int
    """How many non-empty batches from the other end the sender has processed so far."""
    arrived_s: float
    """When the last of those arrived, by the sender's clock."""
    entries: list[Entry]
    slice_bytes: int = 0
    """The size of slice that suits the link, as far as the sender knows."""
    patient: bool = False
    """Its acknowledgement may wait for a batch that goes the other way."""
    number: int = 0
    """Its place among the sender's non-empty batches."""
    byte_s: float = 0.0
    """How long a byte of the sender takes on the link. Zero if it does not know."""
    peers_saved_bytes: int = 0
    """The total of `saved_bytes` in the batches that the sender has received."""
    packing: Packing = Packing.WHERE_IT_PAYS
    saved_bytes: int = 0
    """By how much its payloads are shorter for being packed."""
