"""The arithmetic of a sparse key. A push covers the whole segment and names its rows, so a server has one
round for the table, whose cost follows the rows touched."""

import numpy as np

from kvserver.core.placement import block_values, row_values
from kvserver.core.server.optimizing import Updates
from kvserver.core.server.values import Term, Values
from kvserver.errors import ProtocolError
from kvserver.wire.data import Op, Open, Push
from kvserver.wire.dtypes import Array, Buffer, accumulator
from kvserver.wire.parcels import ID, SEED, pack_rows, unpack_ids, unpack_rows
from kvserver.wire.rules import UPDATER, Rule

_PASSES_MAX = 8


def sum_rows(ids: Array, rows: Array) -> tuple[Array, Array]:
    """Sort by id and add up rows that share one, in the order given. The result is new, in a wide dtype."""
    order = np.argsort(ids, kind="stable")
    ids = ids[order]
    starts = np.flatnonzero(np.diff(ids, prepend=-1))
    counts = np.diff(starts, append=len(ids))
    total = rows.take(order[starts], axis=0).astype(accumulator(rows.dtype), copy=False)
    # `reduceat` costs a microsecond for each row of its result, so it gets only the ids that are frequent.
    # The choice depends on an id's own count alone, and so do the bits of its sum.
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


class Table(Values):
    def __init__(self, spec: Open, updates: Updates) -> None:
        super().__init__(spec, updates)
        self._width = row_values(spec.key)
        if self._width < 1 or spec.size % self._width:
            raise ProtocolError(f"a table of {spec.size} values in rows of {self._width}")
        self._rows = self.stored.reshape(-1, self._width)
        self._terms: list[Term] = []
        self._touched: Array = np.empty(0, ID)

    def term(self, push: Push, data: Buffer, owned: bool) -> Term:
        if push.coding:
            raise ProtocolError("compressed rows")
        if push.op is Op.BROADCAST:
            return super().term(push, data, owned)
        if (push.lo, push.hi) != (0, self.stored.size) or (push.op is Op.SEED and len(data) != SEED.size):
            raise ProtocolError("a push of rows must cover the table")
        if push.op is Op.SEED:
            return Term(0, np.frombuffer(data, np.uint8), 1.0, False)
        ids, rows = unpack_rows(data, self.stored.dtype, self._width, len(self._rows))
        return Term(0, rows, push.scale, False, ids)

    def add(self, lo: int, hi: int, op: Op, term: Term, total: Term | None) -> Term | None:
        if op is Op.BROADCAST:
            return super().add(lo, hi, op, term, total)
        self._terms.append(term.kept())
        return None

    def close(
        self, lo: int, hi: int, op: Op, rule: Rule, last: Term | None, so_far: Term | None, weight: float
    ) -> None:
        if op is Op.BROADCAST:
            super().close(lo, hi, op, rule, last, so_far, weight)
            return
        terms, self._terms = [*self._terms, *([last] if last else [])], []
        if op is Op.SEED:
            self._draw(*SEED.unpack(terms[0].values.data))
            return
        ids = np.concatenate([term.rows for term in terms])
        self._touched, total = sum_rows(ids, np.concatenate([self._scaled(lo, hi, term) for term in terms]))
        if op is Op.MEAN:
            total /= weight
        self._apply(self._touched, total.astype(self._wide_dtype, copy=False), rule, adds=False)

    def clear(self, lo: int, hi: int) -> None:
        """A round changes only the rows that it names."""

    def absorb(self, lo: int, hi: int, rule: Rule, term: Term) -> None:
        assert term.rows is not None
        self._apply(
            term.rows, self._scratch(lo, hi, term).astype(self._wide_dtype, copy=False), rule, adds=True
        )

    def gather(self, ids: Buffer) -> Buffer:
        rows = unpack_ids(ids, len(self._rows))
        return pack_rows(rows, self._rows[rows])

    def gather_touched(self) -> Buffer:
        """The rows of the last round that had data."""
        return pack_rows(self._touched, self._rows[self._touched])

    def _apply(self, ids: Array, rows: Array, rule: Rule, adds: bool) -> None:
        if rule.optimizer == UPDATER or (rule.optimizer and self._wide_dtype.kind not in "fc"):
            raise ProtocolError(f"{rule.optimizer} for a table of {self.stored.dtype.name}")
        if rule.optimizer:
            self._optimizer.step(0, self.stored.size, rule, rows, ids)
        elif adds:
            self._weights.reshape(self._rows.shape)[ids] += rows
        else:
            weights = self.stored if self._master is None else self._master
            weights.reshape(self._rows.shape)[ids] = rows.astype(self.stored.dtype)
        if self._master is not None:
            self._rows[ids] = self._master.reshape(self._rows.shape)[ids]

    def _draw(self, seed: int, std: float) -> None:
        """Each block of the grid has a generator of its own, so the values do not depend on the servers."""
        block = block_values(self.spec.key)
        for lo in range(0, self.stored.size if std else 0, block):
            values = self.stored[lo : lo + block]
            generator = np.random.default_rng([seed, (self.spec.offset + lo) // block])
            values[:] = generator.standard_normal(values.size, np.float32) * np.float32(std)
