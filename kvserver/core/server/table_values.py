"""The values of a sparse key, such as an embedding table.

A push covers the whole segment and lists its rows. So a server runs one round for its part of the table, at a
cost proportional to the rows touched.
"""

import numpy as np

from kvserver.core.placement import block_values, row_values
from kvserver.core.server.dense_values import DenseValues
from kvserver.core.server.optimizer_state import Updates
from kvserver.core.server.sums import Contribution
from kvserver.errors import ProtocolError
from kvserver.wire.data import Op, Open, Push
from kvserver.wire.dtypes import Array, Buffer, accumulator
from kvserver.wire.payloads import ID, SEED, pack_rows, unpack_ids, unpack_rows
from kvserver.wire.update_rules import Rule

_PASSES_MAX = 8


def sum_rows(ids: Array, rows: Array) -> tuple[Array, Array]:
    """Sort by id and add up rows that share one, in the order given. The result is new, in a wide dtype."""
    order = np.argsort(ids, kind="stable")
    ids = ids[order]
    starts = np.flatnonzero(np.diff(ids, prepend=-1))
    counts = np.diff(starts, append=len(ids))
    total = rows.take(order[starts], axis=0).astype(accumulator(rows.dtype), copy=False)
    # `reduceat` costs a microsecond for each row of its result, so it is used only for frequent ids. The
    # method depends only on an id's own count, so other ids cannot change the bits of its sum.
    frequent = counts > _PASSES_MAX
    if frequent.any():
        lengths, theirs = counts[frequent], rows.take(order[np.repeat(frequent, counts)], axis=0)
        total[frequent] = np.add.reduceat(theirs, np.cumsum(lengths) - lengths, dtype=total.dtype)
    rare = np.flatnonzero(~frequent)
    for done in range(1, _PASSES_MAX):
        if not (rare := rare[counts[rare] > done]).size:
            break
        total[rare] += rows.take(order[starts[rare] + done], axis=0)
    return ids[starts], total


class TableValues(DenseValues):
    def __init__(self, spec: Open, updates: Updates) -> None:
        super().__init__(spec, updates)
        self._width = row_values(spec.key)
        if self._width < 1 or spec.size % self._width:
            raise ProtocolError(f"a table of {spec.size} values in rows of {self._width}")
        self._rows = self.stored.reshape(-1, self._width)
        self._contributions: list[Contribution] = []
        self._touched: Array = np.empty(0, ID)

    def decode(self, push: Push, data: Buffer, owned: bool) -> Contribution:
        if push.coding:
            raise ProtocolError("compressed rows")
        if push.op is Op.BROADCAST:
            return super().decode(push, data, owned)
        if (push.lo, push.hi) != (0, self.stored.size) or (push.op is Op.SEED and len(data) != SEED.size):
            raise ProtocolError("a push of rows must cover the table")
        if push.op is Op.SEED:
            return Contribution(0, np.frombuffer(data, np.uint8), 1.0, False)
        ids, rows = unpack_rows(data, self.stored.dtype, self._width, len(self._rows))
        return Contribution(0, rows, push.scale, False, ids)

    def add(
        self, lo: int, hi: int, op: Op, contribution: Contribution, total: Contribution | None
    ) -> Contribution | None:
        if op is Op.BROADCAST:
            return super().add(lo, hi, op, contribution, total)
        self._contributions.append(contribution.kept())
        return None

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
        if op is Op.BROADCAST:
            super().close(lo, hi, op, rule, last, so_far, weight)
            return
        contributions, self._contributions = [*self._contributions, *([last] if last else [])], []
        if op is Op.SEED:
            self._will_change(lo, hi)
            self._draw(*SEED.unpack(contributions[0].values.data))
            return
        ids = np.concatenate([contribution.rows for contribution in contributions])
        self._touched, total = sum_rows(
            ids, np.concatenate([self._adder.scaled(lo, hi, contribution) for contribution in contributions])
        )
        if op is Op.MEAN:
            total /= weight
        total = total.astype(self._adder.wide_dtype, copy=False)
        self._will_change(lo, hi, self._touched)
        self._weights.update_rows(self._touched, total, rule, adds=False)

    def clear(self, lo: int, hi: int) -> None:
        """A round changes only the rows that it names."""

    def apply_async(self, lo: int, hi: int, rule: Rule, contribution: Contribution) -> None:
        assert contribution.rows is not None
        rows = self._adder.scratch(lo, hi, contribution).astype(self._adder.wide_dtype, copy=False)
        self._will_change(lo, hi, contribution.rows)
        self._weights.update_rows(contribution.rows, rows, rule, adds=True)

    def rows(self, ids: Buffer | None) -> Buffer:
        wanted = self._touched if ids is None else unpack_ids(ids, len(self._rows))
        return pack_rows(wanted, self._rows[wanted])

    def end_job(self) -> None:
        self._contributions = []

    def _draw(self, seed: int, std: float) -> None:
        """Fill the table with random values. Each block has its own RNG, so placement does not matter."""
        block = block_values(self.spec.key)
        for lo in range(0, self.stored.size if std else 0, block):
            values = self.stored[lo : lo + block]
            generator = np.random.default_rng([seed, (self.spec.offset + lo) // block])
            values[:] = generator.standard_normal(values.size, np.float32) * np.float32(std)
