"""Builds the payloads that must be concatenated, compressed, or copied from an accelerator.

Scheduling only records this work. It is done afterwards, without the driver's lock.
"""

from typing import NamedTuple

import numpy as np

from kvserver.core.client.operations import FlatArray
from kvserver.core.error_feedback import Encoder
from kvserver.wire.data import Entry, Push
from kvserver.wire.dtypes import to_bytes


class DeferredPayload(NamedTuple):
    """The payload goes into the `Push` at `entries[place]` or, if it travels in parts, into `out`."""

    parts: list[tuple[FlatArray, int, int]]
    """Each is `(source, lo, hi)`."""
    encoder: Encoder | None
    entries: list[Entry] | None = None
    place: int = 0
    out: memoryview | None = None
    copies: bool = False
    """The payload is kept for longer than its source is lent."""


def make_payloads(loads: list[DeferredPayload]) -> None:
    # Start all copies from accelerators before waiting for any.
    arrays = [[source[lo:hi] for source, lo, hi in load.parts] for load in loads]
    sources = (source for load in loads for source, _, _ in load.parts)
    for copies in {source.copies for source in sources if not isinstance(source, np.ndarray)}:
        copies.wait()
    for load, parts in zip(loads, arrays, strict=True):
        if load.encoder is not None:
            data = load.encoder.encode(parts[0], load.parts[0][1])
        else:
            data = to_bytes(parts[0] if len(parts) == 1 and not load.copies else np.concatenate(parts))
        if load.entries is not None:
            push = load.entries[load.place]
            assert isinstance(push, Push)
            load.entries[load.place] = push._replace(data=data)
        elif load.out is not None:
            load.out[:] = data
