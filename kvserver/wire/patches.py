"""The changes between two versions of a published model's bytes.

A patch holds new bits, and not differences. So NaN and −0 survive, and a copy that mixes several versions
becomes exact once it has had every patch since the oldest of them.
"""

import struct
from collections.abc import Mapping
from typing import NamedTuple

import msgpack
import numpy as np

from kvserver.errors import ProtocolError
from kvserver.wire.dtypes import Array, Buffer

WORD = np.dtype(np.uint16)
_SKIP = 255
_HEADER = struct.Struct("<QQQ")


class ChangedWords(NamedTuple):
    start: int
    """In words, from the start of a server's piece."""
    gaps: bytes | None
    """How many unchanged words precede each changed one. A 255 adds to the next byte. None: all change."""
    words: bytes


class PatchHeader(NamedTuple):
    serial: int
    parent: int
    oldest_needed: int


def update(old: Array, new: Array, start: int) -> ChangedWords | None:
    """Make the words of `old` equal to those of `new`, and return what that took."""
    if not (count := np.count_nonzero(differ := old != new)):
        return None
    if 3 * count > 2 * old.size:
        old[:] = new
        return ChangedWords(start, None, new.tobytes())
    places = np.flatnonzero(differ)
    old[places] = words = new[places]
    skips, rests = np.divmod(np.diff(places, prepend=-1).astype(np.uint32) - 1, _SKIP)
    ends = np.cumsum(skips + 1, dtype=np.intp)
    gaps = np.full(ends[-1], _SKIP, np.uint8)
    gaps[ends - 1] = rests
    return ChangedWords(start, gaps.tobytes(), words.tobytes())


def pack(header: PatchHeader, changes: list[ChangedWords]) -> bytes:
    body: bytes = msgpack.packb(changes)
    return _HEADER.pack(*header) + body


def joined(by_offset: Mapping[int, Buffer]) -> bytes:
    """One patch for a whole model, from those for its pieces, which begin at these offsets in bytes."""
    changes = [
        ChangedWords(offset // WORD.itemsize + start, gaps, words)
        for offset, patch in by_offset.items()
        for start, gaps, words in msgpack.unpackb(memoryview(patch)[_HEADER.size :])
    ]
    return pack(PatchHeader(0, 0, 0), changes)


def header_of(patch: Buffer) -> PatchHeader:
    if len(patch) < _HEADER.size:
        raise ProtocolError("a patch without a header")
    return PatchHeader(*_HEADER.unpack_from(patch))


def apply(patch: Buffer, piece: Array) -> None:
    """`piece` has the bytes of the piece that the patch was made for."""
    try:
        for start, gaps, data in msgpack.unpackb(memoryview(patch)[_HEADER.size :]):
            target, words = piece.view(WORD)[start:], np.frombuffer(data, WORD)
            if gaps is None:
                target[: words.size] = words
            else:
                steps = np.frombuffer(gaps, np.uint8)
                ends = steps != _SKIP
                target[np.cumsum(steps + ends, dtype=np.intp)[ends] - 1] = words
    except (IndexError, TypeError, ValueError, msgpack.UnpackException) as error:
        raise ProtocolError(f"malformed patch: {error}") from None
