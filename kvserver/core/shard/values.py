"""The interface of a segment's stored values. `dense_values` and `tables/` implement it.

A `Segment` decides when a round closes, and its `Values` compute the result. For each range, a round calls:

    decode(push)             for each push that has data
    add(...)                 for all but the last of those, and `keep` if a total outlives its message
    close or close_empty     once

If the segment has copies, the primary calls `combine` first, and all of them `close` with that one total.

`lo:hi` counts values from the segment's start. Input that no correct worker sends raises `ProtocolError`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from kvserver.core.shard.codec_cache import EncodedRange
from kvserver.core.shard.sums import Contribution
from kvserver.wire.data import Change, Op, Open, Push, Want
from kvserver.wire.dtypes import Array, Buffer
from kvserver.wire.payloads import StoredState
from kvserver.wire.tables import Page
from kvserver.wire.update_rules import Rule


class Undo(Protocol):
    def close(self) -> None: ...

    def put_back(self) -> None: ...


class Snapshot(NamedTuple):
    """All that something held at one moment, however it changes while the pages are read."""

    pages: Iterator[Page]
    close: Callable[[], None] = lambda: None


class Values(ABC):
    spec: Open
    stored: Array
    """The outcome of the last round, flat, as a plain pull reads it."""
    has_encoded = False
    """Whether `forms` may have anything but the values themselves."""
    before_change: list[Callable[[int, int, Array | None], None]]
    """Each is called before the values or the state of a range change, with the rows if only some do."""

    @abstractmethod
    def decode(self, push: Push, data: Buffer, owned: bool) -> Contribution:
        """Check a push's payload, and view it as values. If it is `owned`, it may be kept and overwritten."""

    @abstractmethod
    def add(
        self, lo: int, hi: int, op: Op, contribution: Contribution, total: Contribution | None
    ) -> Contribution | None:
        """Return the new running total, which may be `contribution` itself. None if this object keeps it."""

    @abstractmethod
    def keep(self, lo: int, hi: int, total: Contribution) -> Contribution:
        """`lo:hi` of a running total, in memory that stays valid after its message is acknowledged."""

    @abstractmethod
    def combine(
        self, lo: int, hi: int, op: Op, last: Contribution | None, so_far: Contribution | None
    ) -> Contribution:
        """A round's total, in memory of its own. Closing with it alone gives the same bits."""

    @abstractmethod
    def pack(self, total: Contribution) -> Buffer:
        """The data of a `Change`."""

    @abstractmethod
    def unpack(self, change: Change, data: Buffer) -> Contribution: ...

    @abstractmethod
    def close(
        self,
        lo: int,
        hi: int,
        op: Op,
        rule: Rule,
        last: Contribution | None,
        so_far: Contribution | None,
        weight: float,
    ) -> None:
        """Add the `last` push, if it has data. Store the outcome, or step the rule's optimizer with it."""

    @abstractmethod
    def close_empty(self, lo: int, hi: int, *, clears: bool) -> None:
        """Close a sum or a mean in which no push had data. It `clears` unless it has an optimizer."""

    @abstractmethod
    def apply_async(self, lo: int, hi: int, rule: Rule, contribution: Contribution) -> None:
        """For `dist_async`: apply one push by itself, through the optimizer or else by adding it."""

    @abstractmethod
    def forms(self, lo: int, hi: int, changes: bool = False) -> list[tuple[int, int, EncodedRange | None]]:
        """The parts of a range, each with its compressed values, or last change, if it is sent as that."""

    @abstractmethod
    def residual(self, lo: int, hi: int) -> StoredState:
        """What the compression of a range's results has left over. `restore` takes it too."""

    @abstractmethod
    def drop_residual(self, lo: int, hi: int) -> None: ...

    @abstractmethod
    def answer(self, want: Want, data: Buffer, has_data: bool) -> Buffer:
        """For a sparse key: the reply to one of the `TABLE_WANTS`, after a round that `has_data` or not."""

    @abstractmethod
    def export(self, lo: int, hi: int) -> StoredState:
        """All that a checkpoint needs of a range."""

    @abstractmethod
    def restore(self, lo: int, hi: int, state: StoredState) -> None:
        """The opposite of `export`."""

    def load(self, lo: int, hi: int, data: Buffer) -> None:
        """Take the payload of an `Op.RESTORE`."""
        self.restore(lo, hi, StoredState.unpack(data, hi - lo))

    def has_loaded(self, data: Buffer) -> bool:
        """For a repeated `Op.RESTORE`: whether it has been loaded, and must not be again."""
        return False

    @abstractmethod
    def keep_old(self) -> Undo:
        """From now on, keep what is needed to go back to the present state."""

    @abstractmethod
    def snapshot(self) -> Snapshot:
        """For a new copy, which passes each page to `fill`."""

    @abstractmethod
    def fill(self, page: Page) -> None: ...

    def forget_open(self) -> None:  # noqa: B027
        """Drop the open round, and the scans."""

    @abstractmethod
    def end_job(self) -> None:
        """Drop what belongs to a job: its open round, and its compression."""
