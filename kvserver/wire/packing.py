"""Packs a payload into fewer bytes, without changing a bit.

A payload is taken as words of four bytes, whatever its dtype. It has one of two forms:

- **Halves.** The low half of every word is zero, as in a float32 gradient under bfloat16 autocast. Only the
  high halves travel.
- **Planes.** The k-th bytes of all words make a plane. Each is left out if it is all zeros, stays as it is if
  it looks like noise, and otherwise is Huffman-coded by Zstandard. Bytes after the last whole word follow.

Dividing a sum by three fills its low bits. So the planes may be those of the sum, with a divisor.
"""

import itertools
import math

import numpy as np
import zstandard

from kvserver.errors import ProtocolError
from kvserver.limits import MESSAGE_BYTES_MAX
from kvserver.wire.dtypes import Array, Buffer, Sealed, opened, to_bytes

_WORD, _HALF, _FLOAT = np.dtype("<u4"), np.dtype("<u2"), np.dtype("<f4")
_SAMPLE_WORDS = 256
# A sample of noise has about 162 different bytes.
_NOISE_BYTES_MIN = 128
# Zstandard has no switch for Huffman coding alone. With these it finds long runs, and hardly looks for more.
_HUFFMAN = zstandard.ZstdCompressionParameters(strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6)
_SMALLEST_NORMAL = 0x0080_0000
_DIVISOR_MAX = 2**24


class Packed(Sealed):
    """It has the length of the payload that it stands for."""

    __slots__ = ("_size_bytes", "data", "divisor", "plane_bytes")

    def __init__(
        self, data: Buffer | Sealed, size_bytes: int, plane_bytes: tuple[int, ...] = (), divisor: float = 1.0
    ) -> None:
        """Without `plane_bytes`, `data` has the halves. Raises `ProtocolError` if the sizes disagree."""
        words, rest = divmod(size_bytes, 4)
        if plane_bytes:
            fits = len(plane_bytes) == 4 and 0 <= min(plane_bytes) <= max(plane_bytes) <= words
            total = sum(plane_bytes) + rest
        else:
            fits, total = not rest, 2 * words
        is_within_limits = 4 <= size_bytes <= MESSAGE_BYTES_MAX and 1 <= divisor <= _DIVISOR_MAX
        if not (fits and is_within_limits and type(total) is int and total == len(data)):
            raise ProtocolError(f"a packed payload of {len(data)} bytes does not fit its description")
        self.data, self._size_bytes, self.plane_bytes, self.divisor = data, size_bytes, plane_bytes, divisor

    def __len__(self) -> int:
        return self._size_bytes

    def open(self, into: memoryview | None = None) -> memoryview:
        if into is None:
            into = np.empty(self._size_bytes, np.uint8).data
        data, words = memoryview(opened(self.data)), np.frombuffer(into, _WORD, self._size_bytes // 4)
        if not self.plane_bytes:
            np.left_shift(np.frombuffer(data, _HALF), 16, out=words, dtype=_WORD)
            return into
        edges = [0, *itertools.accumulate(self.plane_bytes)]
        planes = _decoded([data[lo:hi] for lo, hi in itertools.pairwise(edges)], words.size)
        np.left_shift(_joined(*planes[2:]), 16, out=words, dtype=_WORD)
        if edges[2]:
            words |= _joined(*planes[:2])
        into[words.nbytes :] = data[edges[-1] :]
        if self.divisor != 1:
            with np.errstate(all="ignore"):
                np.divide(words.view(_FLOAT), _FLOAT.type(self.divisor), out=words.view(_FLOAT))
        return into


def as_halves(payload: Buffer) -> Packed | None:
    """None unless all low halves are zero."""
    # The first look rules out nearly all other payloads, at no cost.
    if payload[0] or payload[1] or payload[-3] or payload[-4] or len(payload) % 4:
        return None
    words = np.frombuffer(payload, _WORD)
    if np.bitwise_or.reduce(words) & 0xFFFF:
        return None
    return Packed(to_bytes((words >> 16).astype(_HALF)), len(payload))


class PlaneCoder:
    """For one thread."""

    def __init__(self) -> None:
        self._compress = zstandard.ZstdCompressor(compression_params=_HUFFMAN).compress

    def pack(self, payload: Buffer, weight: float = 1.0) -> Packed:
        """The payload may be a float32 sum that was divided by `weight`. If it is not, nothing is lost."""
        words, divisor = np.frombuffer(payload, _WORD, len(payload) // 4), 1.0
        fills_low_bits = 1 < weight <= _DIVISOR_MAX and math.frexp(weight)[0] != 0.5
        if fills_low_bits and (sums := _sums(words, weight)) is not None:
            words, divisor = sums, weight
        used, planes = int(np.bitwise_or.reduce(words)), []
        for shift in range(0, 32, 8):
            is_used = used >> shift & 255
            planes.append(
                self._coded((words >> shift if shift else words).astype(np.uint8)) if is_used else b""
            )
        data = b"".join([*planes, payload[words.nbytes :]])
        return Packed(data, len(payload), tuple(map(len, planes)), divisor)

    def _coded(self, plane: Array) -> Buffer:
        if len(set(_sample(plane).tobytes())) >= _NOISE_BYTES_MIN:
            return plane.data
        coded = self._compress(plane.data)
        return coded if len(coded) < plane.size else plane.data


def _sample(values: Array) -> Array:
    return values[:: values.size // _SAMPLE_WORDS | 1]


def _sums(words: Array, weight: float) -> Array | None:
    """Words with more zeros which, as floats divided by `weight`, give just these on any machine. Or None."""
    means, divisor, sample = words.view(_FLOAT), _FLOAT.type(weight), _sample(words)
    with np.errstate(all="ignore"):
        rounded = _rounded(sample.view(_FLOAT) * divisor)
        if 2 * np.count_nonzero(rounded & 255) >= np.count_nonzero(sample & 255):
            return None
        # Machines differ in what they make of subnormal numbers. A NaN fails the comparison below.
        if ((words << 1) - 1).min() < 2 * _SMALLEST_NORMAL - 1:
            return None
        products = means * divisor
        sums = _rounded(products)
        too_rough = np.flatnonzero(sums.view(_FLOAT) / divisor != means)
        exact = products[too_rough]
        sums[too_rough] = exact.view(_WORD)
        return sums if (exact / divisor == means[too_rough]).all() else None


def _rounded(products: Array) -> Array:
    """The bits of each, less the error of a division and a multiplication."""
    words: Array = products.view(_WORD) + 2
    words &= 0xFFFF_FFFC
    return words


def _decoded(planes: list[memoryview], count: int) -> list[Array]:
    decompress, arrays = zstandard.ZstdDecompressor().decompress, []
    for plane in planes:
        try:
            # The check comes first, since Zstandard allocates as much as a frame asks for.
            if 0 < len(plane) < count and zstandard.frame_content_size(plane) == count:
                plane = memoryview(decompress(plane, allow_extra_data=False))
        except zstandard.ZstdError as error:
            raise ProtocolError(f"a packed payload is damaged: {error}") from None
        if len(plane) not in (0, count):
            raise ProtocolError(f"a packed payload has a plane of another size than {count} bytes")
        arrays.append(np.frombuffer(plane, np.uint8) if plane else np.zeros(count, np.uint8))
    return arrays


def _joined(low: Array, high: Array) -> Array:
    halves = high.astype(_HALF)
    halves <<= 8
    halves |= low
    return halves
