"""Reads a table page by page, and writes a hashed one back, so that no process ever holds all of it."""

import contextlib
import secrets
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from kvserver.core.worker.operations import Key, Operation, Payloads
from kvserver.errors import KVStoreError
from kvserver.wire.data import LAST_CLOSED, NO_ROUND, Op, Want
from kvserver.wire.keys import Piece
from kvserver.wire.tables import Page, Scan, ScanStep
from kvstore.connection.engine import Engine
from kvstore.ops.stored.stored_state import begin
from kvstore.ops.tensors.sparse_rows import split_by_piece

_ATTEMPTS_MAX = 5

T = TypeVar("T")


class _Interrupted(KVStoreError):
    pass


def scan_table(engine: Engine, key: Key, read: Callable[["TableScan"], T], **options: Any) -> T:
    """Return `read(scan)`. If part of the table moves to another server meanwhile, `read` is called anew."""
    for _ in range(_ATTEMPTS_MAX - 1):
        with contextlib.suppress(_Interrupted), contextlib.closing(TableScan(engine, key, **options)) as scan:
            return read(scan)
    with contextlib.closing(TableScan(engine, key, **options)) as scan:
        return read(scan)


class TableScan:
    """A table as of this worker's latest push or, for a client, at one closed round. Close it."""

    def __init__(self, engine: Engine, key: Key, *, since: int = 0, with_state: bool = False) -> None:
        self.number = 1 + secrets.randbelow(2**53)
        self._engine = engine
        self._key = key
        try:
            self.facts = [
                page.facts for page in self._ask(key, Scan(ScanStep.OPEN, self.number, since, with_state))()
            ]
            """Of each server."""
        except KVStoreError:
            self.close()
            raise

    def pages(self) -> Iterator[Page]:
        """The next page travels while the caller has this one."""
        for piece in self._key.pieces:
            following = self._ask_piece(piece, ScanStep.NEXT)
            while (page := following()[0]).arrays:
                following = self._ask_piece(piece, ScanStep.NEXT)
                yield page

    def close(self) -> None:
        with contextlib.suppress(KVStoreError):  # The table, or the job, is gone.
            for wait in [self._ask_piece(piece, ScanStep.CLOSE) for piece in self._key.pieces]:
                wait()

    def _ask_piece(self, piece: Piece, step: ScanStep) -> Callable[[], list[Page]]:
        round = LAST_CLOSED if self._engine.worker.is_client else NO_ROUND
        return self._ask(Key.part(self._key.scope, self._key.spec, piece, round), Scan(step, self.number))

    def _ask(self, key: Key, scan: Scan) -> Callable[[], list[Page]]:
        payloads = Payloads(Want.SCAN, ids=dict.fromkeys(key.pieces, scan.pack()))
        wait = begin(self._engine, [Operation(key, 0, payloads=payloads)])

        def finish() -> list[Page]:
            wait()
            pages = list(map(Page.unpack, payloads.answers.values()))
            for page in pages:
                if "problem" in page.facts:
                    kind = _Interrupted if "interrupted" in page.facts else KVStoreError
                    raise kind(f"cannot read {key}: {page.facts['problem']}")
            return pages

        return finish


def write_table(engine: Engine, key: Key, facts: dict[str, Any], pages: Iterable[Page]) -> None:
    """Replace a hashed table by what a scan with state gave, under any number of servers."""

    def send(parts: dict[Piece, Page]) -> Callable[[], None]:
        operations = [
            Operation(
                Key.part(key.scope, key.spec, piece, NO_ROUND),
                0,
                Op.RESTORE,
                payloads=Payloads(pushes={piece: page.pack()}),
            )
            for piece, page in parts.items()
        ]
        return begin(engine, operations)

    wait = send(dict.fromkeys(key.pieces, Page(facts=facts)))
    try:
        for page in pages:
            parts = {
                piece: Page({name: array[part] for name, array in page.arrays.items()})
                for piece, part in _split(key, page)
            }
            wait()
            wait = send(parts)
    finally:
        wait()


def _split(key: Key, page: Page) -> Iterator[tuple[Piece, Any]]:
    if (buckets := page.arrays.get("bucket")) is None:
        return ((piece, part) for piece, _, part in split_by_piece(key, page.arrays["id"]))
    return ((one, (buckets >= one.offset) & (buckets < one.offset + one.segment_size)) for one in key.pieces)
