"""Adds up rows that share an id."""

import numpy as np

from kvserver.wire.dtypes import Array, accumulator

_PASSES_MAX = 8


def sum_rows(ids: Array, rows: Array) -> tuple[Array, Array]:
    """Sort by id and add up rows that share one, in the order given. The result is new, in a wide dtype."""
    order = np.argsort(ids, kind="stable")
    ids = ids[order]
    starts = np.flatnonzero(_are_first(ids))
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


def union(parts: list[Array]) -> Array:
    """The distinct ids of several arrays, each sorted and without repeats."""
    if len(parts) == 1:
        return parts[0].copy()
    ids = np.sort(np.concatenate(parts))
    return ids.compress(_are_first(ids))


def are_among(ids: Array, others: Array) -> Array:
    """For each id, whether the sorted `others` have it."""
    if not others.size:
        return np.zeros(ids.size, bool)
    found: Array = others.take(others.searchsorted(ids), mode="clip") == ids
    return found


def _are_first(ids: Array) -> Array:
    first = np.ones(ids.size, bool)
    np.not_equal(ids[1:], ids[:-1], out=first[1:])
    return first
