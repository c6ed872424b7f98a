"""Writes pages back to keys on the servers, however those are placed now."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from kvserver.core.worker.operations import Key, Operation, Payloads
from kvserver.wire.data import NO_ROUND, Op
from kvserver.wire.keys import Piece
from kvserver.wire.pages import Page, pack_pages
from kvstore.connection.engine import Engine
from kvstore.ops.stored.calls import begin
from kvstore.ops.stored.scans import batches
from kvstore.ops.tensors.sparse_rows import split_by_piece


def load_pages(
    engine: Engine, pages: Iterable[tuple[Key, Page]], progress: Callable[[int], None] = lambda _: None
) -> None:
    """Take pages as a scan gives them. If values have changed, all workers must call `refresh` afterwards.

    `progress` gets the number of values so far.
    """
    waits: list[Callable[[], None]] = []
    done = 0
    try:
        for batch in batches(((key, page, page.size) for key, page in pages), lambda item: item[2]):
            by_segment: dict[int, _SegmentLoad] = defaultdict(_SegmentLoad)
            for key, page, size in batch:
                is_whole = size == key.size and len(key.pieces) == 1 and "start" in page.facts
                for piece, part in [(key.pieces[0], page)] if is_whole else _split(key, page):
                    by_segment[piece.segment].add(key, piece, part)
                done += size
            operations = [load.operation() for load in by_segment.values()]
            # A hashed table's pages must take effect in order, also if some are repeated after a failover.
            while waits:
                waits.pop()()
            waits.append(begin(engine, operations))
            progress(done)
    finally:
        for wait in waits:
            wait()


class _SegmentLoad:
    """One request. Neighbours with the same columns and step counts, such as small keys, become one page."""

    def __init__(self) -> None:
        self._pieces: list[Piece] = []
        self._runs: list[tuple[int, list[Page]]] = []

    def add(self, key: Key, piece: Piece, page: Page) -> None:
        last = self._runs[-1][1][-1] if self._runs and self._pieces[-1].hi == piece.lo else None
        if last and "start" in page.facts and page_form(last) == page_form(page):
            self._runs[-1][1].append(page)
        else:
            self._runs.append((piece.lo, [page]))
        self._key = key
        self._pieces.append(piece)

    def operation(self) -> Operation:
        key, pieces = self._key, self._pieces
        piece = pieces[0]._replace(lo=min(one.lo for one in pieces), hi=max(one.hi for one in pieces))
        pages = (run[0] if key.spec.hashed else _at(lo, joined(run)) for lo, run in self._runs)
        payloads = Payloads(pushes={piece: pack_pages(pages)})
        return Operation(Key.part(key.scope, key.spec, piece, NO_ROUND), 0, Op.LOAD, payloads=payloads)


def joined(pages: list[Page]) -> Page:
    """Adjacent pages of a range, as one."""
    if len(pages) == 1:
        return pages[0]
    arrays = {name: np.concatenate([page.arrays[name] for page in pages]) for name in pages[0].arrays}
    return Page(arrays, pages[0].facts)


def page_form(page: Page) -> tuple[Any, ...]:
    return page.facts["optimizer"], page.facts["steps"], *page.arrays


def _at(start: int, page: Page) -> Page:
    return Page(page.arrays, {**page.facts, "start": start})


def _split(key: Key, page: Page) -> Iterator[tuple[Piece, Page]]:
    """The part of a page for each piece of its key, with the range of the segment that it goes to."""
    arrays, facts = page
    parts: Iterable[tuple[Piece, Any]]
    if "start" in facts:
        parts = _ranges(key, facts["start"], facts["start"] + page.size)
    elif "row" in arrays:
        for piece, first, part in split_by_piece(key, arrays["row"]):
            rows = {name: array[part] for name, array in arrays.items()}
            yield piece, Page(rows | {"row": rows["row"] - first}, facts)
        return
    elif (ids := arrays.get("id", arrays.get("dropped"))) is not None:
        parts = ((piece, part) for piece, _, part in split_by_piece(key, ids))
    else:
        buckets = arrays.get("bucket", np.empty(0))
        parts = ((one, (buckets >= one.offset) & (buckets < one.offset + one.hi)) for one in key.pieces)
    for piece, part in parts:
        if (own := Page({name: array[part] for name, array in arrays.items()}, facts)).size or facts:
            yield piece, own


def _ranges(key: Key, start: int, stop: int) -> Iterator[tuple[Piece, slice]]:
    for piece in key.pieces:
        shift = piece.lo - piece.offset
        if (lo := max(piece.lo, start + shift)) < (hi := min(piece.hi, stop + shift)):
            yield piece._replace(lo=lo, hi=hi), slice(lo - shift - start, hi - shift - start)
