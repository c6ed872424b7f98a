"""Reads keys from the servers a page at a time, so that no process ever holds all of a large one."""

import contextlib
import secrets
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from kvserver.core.worker.operations import Key, Operation, Payloads
from kvserver.errors import KVStoreError, UnknownKey
from kvserver.limits import PAGE_VALUES
from kvserver.wire.data import LAST_CLOSED, NO_ROUND, Want
from kvserver.wire.keys import Layout, Piece
from kvserver.wire.pages import Columns, Page, ScanRequest, ScanStep, unpack_pages
from kvstore.connection.engine import Engine
from kvstore.ops.stored.calls import begin

_ATTEMPTS_MAX = 20

T = TypeVar("T")


class ScanRefused(KVStoreError):
    """A server does not know the changes that were asked for."""


class ScanInterrupted(KVStoreError):
    """A segment has moved to another server, which has no view of it."""


def scan(engine: Engine, keys: list[Key], columns: Columns, read: Callable[["Scan"], T], **options: Any) -> T:
    """Return `read(scan)`. If a segment moves to another server meanwhile, `read` is called anew."""

    def attempt() -> T:
        with contextlib.closing(Scan(engine, keys, columns, **options)) as opened:
            opened.open()
            return read(opened)

    for _ in range(_ATTEMPTS_MAX - 1):
        with contextlib.suppress(ScanInterrupted):
            return attempt()
    return attempt()


def batches(items: Iterable[T], size: Callable[[T], int], size_min: int = PAGE_VALUES) -> Iterator[list[T]]:
    batch, total = [], 0
    for item in items:
        batch.append(item)
        if (total := total + size(item)) >= size_min:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


class Scan:
    """The servers freeze each key, for a client at one closed round. Small keys share their requests."""

    def __init__(
        self, engine: Engine, keys: list[Key], columns: Columns, since: int = 0, after_pushes: bool = False
    ) -> None:
        """With `after_pushes`, each key is frozen after this worker's latest push, and otherwise at once."""
        self.number = 1 + secrets.randbelow(2**53)
        self.missing: set[Key] = set()
        """For a client: keys that have been deleted or have no value. Small ones may just get no page."""
        self.keys = keys
        self._engine = engine
        self._request = ScanRequest(ScanStep.OPEN, self.number, columns, since)
        self._after_pushes = after_pushes
        self._keys_in: dict[int, list[Key]] = defaultdict(list)
        """By segment."""
        for key in keys:
            for piece in key.pieces:
                self._keys_in[piece.segment].append(key)
        self._open: dict[int, Piece] = {}

    def open(self) -> None:
        pieces_of: dict[Key, tuple[Piece, ...]] = {}
        for keys in self._keys_in.values():
            keys.sort(key=lambda key: key.pieces[0].lo)
            first, last = keys[0].pieces, keys[-1].pieces
            pieces_of[keys[0]] = first if len(keys) == 1 else (first[0]._replace(hi=last[0].hi),)
        self._open = {piece.segment: piece for pieces in pieces_of.values() for piece in pieces}
        for wait in [self._ask(ScanStep.OPEN, pieces) for pieces in pieces_of.values()]:
            wait()

    def pages(self) -> Iterator[tuple[Key, Page]]:
        """In each key's order, with "start" counted from its beginning. The next ones travel meanwhile."""
        pieces = [piece for piece in self._open.values() if not self._is_missing(piece)]
        waiting = deque(batches(pieces, lambda one: PAGE_VALUES if self._is_hashed(one) else one.hi - one.lo))

        def ask_next() -> dict[Piece, Callable[[], list[Page]]]:
            return {one: self._ask(ScanStep.NEXT, (one,)) for one in (waiting.popleft() if waiting else ())}

        asked = ask_next()
        while asked:
            replies = {piece: wait() for piece, wait in asked.items()}
            for piece, pages in replies.items():
                if pages and any(pages[-1]):
                    waiting.appendleft([piece])
                else:
                    del self._open[piece.segment]
            asked = ask_next()
            for piece, pages in replies.items():
                for page in pages:
                    yield from self._by_key(piece, page)

    def close(self) -> None:
        with contextlib.suppress(KVStoreError):  # The key, or the job, is gone.
            for wait in [self._ask(ScanStep.CLOSE, (piece,)) for piece in self._open.values()]:
                wait()

    def _is_hashed(self, piece: Piece) -> bool:
        return self._keys_in[piece.segment][0].spec.hashed

    def _is_missing(self, piece: Piece) -> bool:
        return self._keys_in[piece.segment][0] in self.missing

    def _by_key(self, piece: Piece, page: Page) -> Iterator[tuple[Key, Page]]:
        keys, (arrays, facts) = self._keys_in[piece.segment], page
        if (start := facts.get("start")) is None:
            yield from [(keys[0], page)] if arrays or facts else ()
        elif len(keys) == 1:
            yield keys[0], Page(arrays, {**facts, "start": start - piece.lo + piece.offset})
        else:
            end, whole = start + page.size, {**facts, "start": 0}
            first, last = (
                bisect_right(keys, at - 1, key=lambda key: key.pieces[0].lo) for at in (start, end)
            )
            for key in keys[first:last]:  # Each is stepped all at once, so it lies within one page.
                lo = key.pieces[0].lo - start
                yield key, Page({name: array[lo : lo + key.size] for name, array in arrays.items()}, whole)

    def _ask(self, step: ScanStep, pieces: tuple[Piece, ...]) -> Callable[[], list[Page]]:
        key = source = self._keys_in[pieces[0].segment][0]
        is_client = self._engine.worker.is_client
        if not (self._after_pushes and step is ScanStep.OPEN):
            source = Key(key.scope, Layout(key.spec, True, pieces))
            source.round = LAST_CLOSED if is_client else NO_ROUND
        payloads = Payloads(Want.SCAN, ids=dict.fromkeys(pieces, self._request._replace(step=step).pack()))
        wait = begin(self._engine, [Operation(source, 0, payloads=payloads)])

        def finish() -> list[Page]:
            try:
                wait()
            except UnknownKey:
                if not is_client or self._after_pushes:
                    raise
                self.missing.add(key)
                return []
            pages = [page for piece in pieces for page in unpack_pages(payloads.answers.pop(piece))]
            for _, facts in pages:
                if "problem" in facts:
                    kind = ScanInterrupted if "interrupted" in facts else ScanRefused
                    raise kind(f"cannot read {key}: {facts['problem']}")
            return pages

        return finish
