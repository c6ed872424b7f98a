"""The interface of segments. Implementations differ in when they apply a push and answer a pull.

A segment is one array on a shard: a piece of a large key, or a page of small ones. It leaves arithmetic to
its `Values`, so any kind of segment works with any kind of values. Sets of ranks are bit masks.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Protocol

from kvserver.core.names import ranks_in
from kvserver.core.shard.readers import Reader
from kvserver.core.shard.sums import Contribution
from kvserver.core.shard.values import Snapshot, Values
from kvserver.wire.data import Change, Pull, Push
from kvserver.wire.tables import Page


class ChangeLog(Protocol):
    """Holds back each change until all copies have it. It calls nothing from within these methods."""

    def add(self, change: Change, total: Contribution | None, priority: float) -> None:
        """Send a change, and later call the segment's `apply`."""

    def then(self, action: Callable[[], None]) -> None:
        """Call `action` once the changes so far have been applied."""


class Segment(ABC):
    values: Values
    log: ChangeLog | None = None
    """Set on the primary of a segment that has copies."""
    awaits_quorum = False
    """While it is set, the shard calls `close_overdue`."""

    @abstractmethod
    def contribute(self, ranks: int, push: Push, owned: bool) -> None:
        """Take a push that counts for `ranks`, and answer the readers that were waiting for it.

        Raises `Mismatch` if the round began with another op or rule, and then changes no value. Unless the
        payload is `owned`, the shard calls `keep` before it acknowledges the push.
        """

    @abstractmethod
    def read(self, reader: Reader) -> None:
        """Offer or reject each part of the reader's range exactly once: now, or when it is ready."""

    @abstractmethod
    def borrows(self, lo: int, hi: int) -> bool:
        """Whether a running total in `lo:hi` still uses a push's borrowed payload."""

    @abstractmethod
    def keep(self, lo: int, hi: int) -> None:
        """Copy what is still needed of the payloads that were pushed to `lo:hi`."""

    @abstractmethod
    def awaited(self, pull: Pull) -> int:
        """The ranks that keep a pull waiting."""

    @abstractmethod
    def missing(self, lo: int, hi: int, round: int) -> int:
        """The ranks that have yet to push some of `lo:hi` in a round."""

    @abstractmethod
    def abandon(self, gone: int) -> None:
        """The `gone` ranks have left the job. Make sure that no reader goes on waiting for them."""

    @abstractmethod
    def closed_rounds(self, lo: int, hi: int) -> list[tuple[int, int, int]]:
        """The parts of a range, each with the last round that it has closed."""

    @abstractmethod
    def mark_initialised(self, lo: int, hi: int) -> None:
        """The range has got a value in another way than by a round."""

    @abstractmethod
    def keep_previous_round(self) -> None:
        """From now on, keep what `go_back_to` needs."""

    @abstractmethod
    def go_back_to(self, round: int | None) -> None:
        """Undo the round after this one, wherever it has closed. Then, or with None, stop keeping rounds."""

    @abstractmethod
    def apply(self, change: Change, total: Contribution | None) -> None:
        """Make a change that has gone through a log, on the primary or on a copy."""

    @abstractmethod
    def is_closing(self, lo: int, hi: int) -> bool:
        """Whether a round of the range is complete, and waits for the copies."""

    @abstractmethod
    def forget_open(self) -> None:
        """Drop the readers, and the pushes that their senders will repeat. The log must be empty."""

    @abstractmethod
    def snapshot(self) -> Snapshot:
        """The values and the closed rounds, for a new copy, which passes each page to `fill`."""

    @abstractmethod
    def fill(self, page: Page) -> None: ...

    def expect(self, everyone: int) -> None:  # noqa: B027
        """In an elastic job: set the ranks that rounds need from now on, including open rounds."""

    def close_overdue(self, now_s: float) -> bool:
        """Close the rounds whose grace time has run out. Return whether that of any other is running."""
        return False

    def promote(self, reader: Reader, priority: float) -> None:  # noqa: B027
        """A waiting reader has become more urgent."""

    def inquire(self, reader: Reader, answer: Callable[[Iterable[int]], None]) -> None:
        """Call `answer` with the ranks that a reader waits for: now, or once that is known."""
        answer(ranks_in(self.awaited(reader.pull)))
