"""Builds the payloads that must be concatenated, compressed, or copied from an accelerator.

Scheduling only records this work. It is done afterwards, without the driver's lock.
"""

from typing import Any, NamedTuple

import numpy as np

from kvserver.core.error_feedback import Encoder
from kvserver.core.worker.operations import FlatArray
from kvserver.wire.data import Entry, Push
from kvserver.wire.dtypes import Array, to_bytes
from kvserver.wire.packing import Packed


class DeferredPayload(NamedTuple):
    """The payload goes into the `Push` at `entries[place]` or, if it travels in parts, into `out`."""

    parts: list[tuple[FlatArray, int, int]]
    """Each is `(source, lo, hi)`."""
    encoder: Encoder | None
    entries: list[Entry] | None = None
    place: int = 0
    out: memoryview | None = None
    copies: bool = False
    """The payload is needed for longer than its source is lent."""
    narrows: bool = False
    """It will cross a network, so its zero halves may stay on the accelerator."""


def make_payloads(loads: list[DeferredPayload]) -> None:
    # Start all copies from accelerators before waiting for any.
    fetched = list(map(_fetch, loads))
    sources = (source for load in loads for source, _, _ in load.parts)
    for copies in {source.copies for source in sources if not isinstance(source, np.ndarray)}:
        copies.wait()
    for load, (parts, are_halves) in zip(loads, fetched, strict=True):
        if load.encoder is not None:
            data = load.encoder.encode(parts[0], load.parts[0][1])
        else:
            data = to_bytes(parts[0] if len(parts) == 1 and not load.copies else np.concatenate(parts))
        if load.entries is not None:
            push = load.entries[load.place]
            assert isinstance(push, Push)
            payload: Any = Packed(data, 2 * len(data)) if are_halves else data
            load.entries[load.place] = push._replace(data=payload)
        elif load.out is not None:
            load.out[:] = data


def _fetch(load: DeferredPayload) -> tuple[list[Array], bool]:
    """The values of each part, and whether those are only their high halves."""
    source, lo, hi = load.parts[0]
    if (
        load.narrows
        and not isinstance(source, np.ndarray)
        and (halves := source.high_halves(lo, hi)) is not None
    ):
        return [halves], True
    return [source[lo:hi] for source, lo, hi in load.parts], False
