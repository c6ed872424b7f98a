"""A table with a fixed number of rows, of which a segment holds a range."""

from collections.abc import Iterator

import numpy as np

from kvserver.core.placement import block_values
from kvserver.core.shard.dense_values import state_pages
from kvserver.core.shard.old_values import OldValues
from kvserver.core.shard.optimizer_state import Updates
from kvserver.core.shard.tables.exports import OpenScan, page_rows
from kvserver.core.shard.tables.row_values import RowValues
from kvserver.core.shard.values import Snapshot
from kvserver.errors import ProtocolError
from kvserver.wire.data import Open
from kvserver.wire.dtypes import Array, Buffer
from kvserver.wire.payloads import SEED
from kvserver.wire.tables import Page
from kvserver.wire.update_rules import Rule


class TableValues(RowValues):
    def __init__(self, spec: Open, updates: Updates) -> None:
        super().__init__(spec, updates)
        if spec.size % self._width:
            raise ProtocolError(f"a table of {spec.size} values in rows of {self._width}")
        self._rows = self.stored.reshape(-1, self._width)
        self._height = len(self._rows)
        self._trained: Array | None = None
        """From the first export on: the step that last changed each row."""

    def _seed(self, data: Buffer) -> None:
        """Fill the table with random values. Each block has its own RNG, so placement does not matter."""
        if len(data) != SEED.size:
            raise ProtocolError("a malformed seed")
        (seed, std), block = SEED.unpack(data), block_values(self.spec.key)
        self._will_change(0, self.stored.size)
        for lo in range(0, self.stored.size if std else 0, block):
            values = self.stored[lo : lo + block]
            generator = np.random.default_rng([seed, (self.spec.offset + lo) // block])
            values[:] = generator.standard_normal(values.size, np.float32) * np.float32(std)

    def _update(self, ids: Array, rows: Array, counts: Array, rule: Rule, *, adds: bool) -> None:
        self._will_change(0, self.stored.size, ids)
        self._weights.update_rows(ids, rows, rule, adds=adds)

    def _read(self, ids: Array) -> Array:
        return self._rows.take(ids, axis=0)

    def _count(self) -> int:
        return len(self._rows)

    def _open_scan(self, after_step: int | None, *, with_state: bool) -> OpenScan:
        """Only an export scans it. Its worker pushes nothing meanwhile, so no round closes."""
        if self._trained is None:
            self._trained = np.zeros(len(self._rows), np.uint32)
        return OpenScan({}, self._pages(self._trained, after_step))

    def _snapshot_rows(self) -> Snapshot:
        old, parts = OldValues(self), self._parts()
        return Snapshot((page for part in parts for page in state_pages(*part, old.export(*part))), old.close)

    def _pages(self, trained: Array, after_step: int | None) -> Iterator[Page]:
        first, length = self.spec.offset // self._width, page_rows(self._width)
        for lo in range(0, len(trained), length):
            steps = trained[lo : lo + length]
            ids = lo + (np.arange(len(steps)) if after_step is None else np.flatnonzero(steps > after_step))
            if ids.size:
                yield Page({"id": ids + first, "value": self._read(ids)})

    def _will_change(self, lo: int, hi: int, ids: Array | None = None) -> None:
        super()._will_change(lo, hi, ids)
        if ids is None:
            self._exports.forget()
        elif self._trained is not None:
            self._trained[ids] = self._step
