"""Lossy codecs that compress float32 values for sending.

A range of values is encoded in blocks, counted from its start. Only the last block may be short. Each block
depends only on its own values, so the bytes may be split between any two blocks, and the result does not
depend on how a key was sliced. Decoding uses only exactly rounded operations, so every machine gets the same
bits.

Callers silence NumPy's warnings, since Inf and NaN are values like any other here.
"""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from kvserver.errors import ProtocolError
from kvserver.limits import CHUNK_VALUES
from kvserver.wire.dtypes import Array, Buffer, dtype_named

_HEADER_BYTES = 8
_TINY = float(np.finfo(np.float32).tiny)
_FLOAT16_OVERFLOW = 65520
_FLOAT16_LEAST_NORMAL = 0x38800000  # The bits of 2**-14 as a float32.
_GROUP = 128
_PLACE_MASK = CHUNK_VALUES - 1
# Fewer would save little beside a small key's headers.
_KEPT_MIN = 32
# A share is a fraction stored in one byte. Code 0 is 1.0, every 16 codes halve it, and code 255 is zero.
# Decoding subtracts the shifted code from the float32 bits of 1.0.
_ONE_BITS, _SHARE_SHIFT = 0x3F800000, 19
# Values are coded in tiles of this size, so that the many passes over a tile stay in a core's cache.
_TILE_VALUES = 16 * CHUNK_VALUES


class Coding(IntEnum):
    RAW = 0
    FP16 = 1
    BF16 = 2
    THRESHOLD = 3
    SIGN = 4
    LEVELS_2 = 5
    LEVELS_4 = 6
    LEVELS_8 = 7
    TOP_32 = 8
    TOP_64 = 9
    TOP_128 = 10
    TOP_256 = 11
    TOP_512 = 12
    TOP_1024 = 13


TOP_CODINGS = {k: Coding[f"TOP_{k}"] for k in (32, 64, 128, 256, 512, 1024)}
"""By the number of values that they keep of each block."""


class Threshold(NamedTuple):
    """A value of magnitude `least` or more is sent as plus or minus `level`. For `Coding.THRESHOLD` only."""

    level: float
    least: float


class Codec(ABC):
    block_values = 1024
    """Must divide `CHUNK_VALUES`."""

    @abstractmethod
    def size_bytes(self, count: int) -> int:
        """The length of `count` values once encoded."""

    @abstractmethod
    def encode_tile(self, values: Array, threshold: Threshold, data: Array) -> None:
        """Fill the bytes `data` from the `values` of one tile."""

    @abstractmethod
    def decode_tile(self, data: Array, values: Array) -> None:
        """Fill the `values` of one tile from the bytes `data`."""

    def tiles(self, count: int) -> Iterator[tuple[slice, slice]]:
        """Yield each tile's slices of the values and the bytes. A tile is whole blocks, or the short one."""
        whole = count - count % self.block_values
        edges = [*range(0, whole, _TILE_VALUES), whole, count]
        for lo, hi in itertools.pairwise(edges):
            if lo < hi:
                yield slice(lo, hi), slice(self.size_bytes(lo), self.size_bytes(hi))

    def decode(self, data: Buffer, count: int) -> Array:
        if count < 1 or len(data) != self.size_bytes(count):
            raise ProtocolError(f"expected {count} compressed values, got {len(data)} bytes")
        encoded, values = np.frombuffer(data, np.uint8), np.empty(count, np.float32)
        for in_values, in_bytes in self.tiles(count):
            self.decode_tile(encoded[in_bytes], values[in_values])
        return values


class _BFloat16(Codec):
    def size_bytes(self, count: int) -> int:
        return 2 * count

    def encode_tile(self, values: Array, threshold: Threshold, data: Array) -> None:
        data.view(dtype_named("bfloat16"))[:] = values

    def decode_tile(self, data: Array, values: Array) -> None:
        values[:] = data.view(dtype_named("bfloat16"))


class _Float16(Codec):
    """Converts by bit operations. NumPy's casts are scalar, and very slow on small (subnormal) gradients."""

    @functools.cached_property
    def _meanings(self) -> Array:
        return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)

    def size_bytes(self, count: int) -> int:
        return 2 * count

    def encode_tile(self, values: Array, threshold: Threshold, data: Array) -> None:
        sizes = np.abs(values)
        if not sizes.max() < _FLOAT16_OVERFLOW:
            data.view(np.float16)[:] = values
            return
        # Adding a power of two that is 13 bits larger rounds a magnitude, and leaves it in the low bits.
        exponents = sizes.view(np.uint32) & 0x7F800000
        exponents.clip(np.uint32(_FLOAT16_LEAST_NORMAL), np.uint32(0x7F800000), out=exponents)
        exponents += 13 << 23
        sizes += exponents.view(np.float32)
        bits = sizes.view(np.uint32)
        exponents -= _FLOAT16_LEAST_NORMAL + (13 << 23)
        exponents >>= 13
        bits += exponents
        signs = np.right_shift(values.view(np.uint32), 16, out=exponents)
        signs &= 0x8000
        bits |= signs
        data.view(np.uint16)[:] = bits

    def decode_tile(self, data: Array, values: Array) -> None:
        self._meanings.take(data.view(np.uint16), out=values, mode="clip")


class _Sign(Codec):
    """One bit for each value, which decodes to the mean of its group's values of that sign (0 is positive).

    Groups must be small, or a matrix's rows with large gradients are averaged with those with small ones, and
    lag far behind. To keep small groups cheap, a mean takes one byte: a share (fraction) of its block's level
    for that sign. The level is chosen to preserve the total of the block's values of that sign.

    A block holds the two levels, the groups' shares for one sign and then the other, and a bit for each
    value.
    """

    block_values = CHUNK_VALUES

    def __init__(self) -> None:
        bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
        self._masks_of_byte = -bits.astype(np.int32)
        self._ones_of_byte = bits.sum(axis=1).astype(np.float32)
        self._shares = (_ONE_BITS - (np.arange(256, dtype=np.int32) << _SHARE_SHIFT)).view(np.float32)
        self._shares[-1] = 0

    def size_bytes(self, count: int) -> int:
        return _parts(count, self.block_values) * _HEADER_BYTES + 2 * _parts(count, _GROUP) + _parts(count, 8)

    def encode_tile(self, values: Array, threshold: Threshold, data: Array) -> None:
        levels, shares, signs = self._fields(data, values.size)
        spare = -values.size % _GROUP
        groups = (np.concatenate([values, np.zeros(spare, np.float32)]) if spare else values).reshape(
            -1, _GROUP
        )
        packed = np.packbits(groups < 0, bitorder="little")
        signs[:] = packed[: signs.size].reshape(signs.shape)

        # By block, side and group.
        counts, totals = np.empty((2, *shares.shape), np.float32)
        by_group = len(shares), -1
        counts[:, 1] = _sums(self._ones_of_byte.take(packed).reshape(len(groups), -1)).reshape(by_group)
        counts[:, 0] = _GROUP - counts[:, 1]
        counts[-1, 0, -1] -= spare
        side = np.maximum(groups, np.zeros(_GROUP, np.float32))
        totals[:, 0] = _sums(side).reshape(by_group)
        totals[:, 1] = _sums(np.subtract(groups, side, out=side)).reshape(by_group)

        means = np.abs(totals) / np.maximum(counts, 1)
        peaks = means.max(axis=2, keepdims=True)
        below_one = _ONE_BITS - (means / np.where(peaks, peaks, np.float32(1))).view(np.int32)
        shares[:] = (below_one + (1 << _SHARE_SHIFT - 1) >> _SHARE_SHIFT).clip(0, 255)
        levels[:] = totals.sum(axis=2) / np.maximum((counts * self._shares[shares]).sum(axis=2), 1)
        if (lost := ~np.isfinite(levels).all(axis=1)).any():
            levels[lost], shares[lost] = _not_finite(values.reshape(by_group)[lost])[:, None], 0

    def decode_tile(self, data: Array, values: Array) -> None:
        levels, shares, signs = self._fields(data, values.size)
        means = (levels[:, :, None] * self._shares.take(shares)).view(np.int32)
        above, below = means[:, 0].reshape(-1, 1), means[:, 1].reshape(-1, 1)
        short = values.size % _GROUP
        bits = np.empty(len(above) * _GROUP, np.int32) if short else values.view(np.int32)
        masks = bits[: 8 * signs.size].reshape(*signs.shape, 8)
        self._masks_of_byte.take(signs, axis=0, out=masks, mode="clip")
        # The masks choose between the bits of the two means.
        groups = bits.reshape(-1, _GROUP)
        groups &= above ^ below
        groups ^= above
        if short:
            values[:] = bits[: values.size].view(np.float32)

    def _fields(self, data: Array, count: int) -> tuple[Array, Array, Array]:
        """Views of the levels, the shares and the signs, each with a row for every block."""
        records = data.reshape(_parts(count, self.block_values), -1)
        signs_start = _HEADER_BYTES + 2 * _parts(min(count, self.block_values), _GROUP)
        shares = records[:, _HEADER_BYTES:signs_start].reshape(len(records), 2, -1)
        return records[:, :_HEADER_BYTES].view(np.float32), shares, records[:, signs_start:]


class _Quantizer(Codec):
    """A block is two float32 numbers, and then a code for each value, from the low bits of a byte up."""

    def __init__(self, bits: int, meanings: Array) -> None:
        """`meanings` gives each code's unscaled value, which `_restore` turns into the decoded one."""
        self._bits = bits
        codes_of_byte = np.arange(256)[:, None] >> np.arange(0, 8, bits) & (1 << bits) - 1
        self._meanings_of_byte = meanings[codes_of_byte]

    @abstractmethod
    def _quantize(self, blocks: Array, threshold: Threshold) -> tuple[Array, Array, Array]:
        """Encode blocks, one in each row. Return their first and second header numbers, and packed codes."""

    @abstractmethod
    def _restore(self, first: Array, second: Array, blocks: Array) -> None:
        """Scale the codes' `meanings` in `blocks` into values, in place. The header numbers are columns."""

    def size_bytes(self, count: int) -> int:
        return _parts(count, self.block_values) * _HEADER_BYTES + _parts(count * self._bits, 8)

    def encode_tile(self, values: Array, threshold: Threshold, data: Array) -> None:
        blocks = values.reshape(-1, min(values.size, self.block_values))
        records = data.reshape(len(blocks), -1)
        numbers = records[:, :_HEADER_BYTES].view(np.float32)
        numbers[:, 0], numbers[:, 1], records[:, _HEADER_BYTES:] = self._quantize(blocks, threshold)

    def decode_tile(self, data: Array, values: Array) -> None:
        blocks = values.reshape(-1, min(values.size, self.block_values))
        records = data.reshape(len(blocks), -1)
        numbers, codes = records[:, :_HEADER_BYTES].copy().view(np.float32), records[:, _HEADER_BYTES:]
        table = self._meanings_of_byte
        if blocks.shape[1] == self.block_values:
            # With "clip", which no byte needs, NumPy writes straight into `out`.
            table.take(codes, axis=0, out=blocks.reshape(*codes.shape, -1), mode="clip")
        else:
            values[:] = table.take(codes, axis=0).ravel()[: values.size]
        self._restore(numbers[:, :1], numbers[:, 1:], blocks)

    def _pack(self, codes: Array) -> Array:
        """Pack codes, given one to a byte, into `bits` bits each."""
        if self._bits == 8:
            return codes
        if spare := -codes.shape[1] % (8 // self._bits):
            codes = np.concatenate([codes, np.zeros((len(codes), spare), np.uint8)], axis=1)
        if self._bits == 4:
            pairs = codes.view(np.uint16)
            return pairs | pairs >> 4
        # The product has the four codes side by side in its top byte.
        return codes.view(np.uint32) * np.uint32(0x01041040) >> 24


class _ThresholdQuantizer(_Quantizer):
    """Codes a value as zero, plus or minus the level, or not finite. The second number says Inf or NaN."""

    def __init__(self) -> None:
        super().__init__(2, np.array([0, 1, -1, np.nan], np.float32))

    def _quantize(self, blocks: Array, threshold: Threshold) -> tuple[Array, Array, Array]:
        least = np.float32(max(threshold.least, _TINY))
        codes = (blocks <= -least).view(np.uint8)
        codes += codes
        codes += (blocks >= least).view(np.uint8)
        finite, special = np.isfinite(blocks), np.zeros(len(blocks), np.float32)
        if not finite.all():
            codes[~finite] = 3
            special = np.where(finite, 0, blocks).sum(axis=1)
        return np.array(threshold.level, np.float32), special, self._pack(codes)

    def _restore(self, first: Array, second: Array, blocks: Array) -> None:
        blocks *= first
        if second.any():
            np.copyto(blocks, second, where=np.isnan(blocks))


class _Levels(_Quantizer):
    """Rounds to evenly spaced levels that span a block's values. The header is the lowest and the step."""

    def __init__(self, bits: int) -> None:
        super().__init__(bits, np.arange(1 << bits, dtype=np.float32))

    def _quantize(self, blocks: Array, threshold: Threshold) -> tuple[Array, Array, Array]:
        lowest = blocks.min(axis=1)
        step = (blocks.max(axis=1) - lowest) / np.float32((1 << self._bits) - 1)
        places = blocks - lowest[:, None]
        places /= np.maximum(step, np.float32(_TINY))[:, None]
        if self._bits == 2:
            places, shift, stretch = _fit_four_levels(places)
            lowest, step = lowest + shift * step, stretch * step
        else:
            np.rint(places, out=places)
        if (lost := ~np.isfinite(lowest + step)).any():
            lowest[lost], step[lost], places[lost] = _not_finite(blocks[lost]), 0, 0
        return lowest, step, self._pack(places.astype(np.uint8))

    def _restore(self, first: Array, second: Array, blocks: Array) -> None:
        blocks *= second
        blocks += first


class _Largest(Codec):
    """Keeps the `kept` values of each block that have the largest magnitudes. The others decode to zero.

    A block holds the least magnitude and a step, and then 16 bits for each kept value: its sign, its number
    of steps above the least magnitude in 3 bits, and its place in 12.
    """

    block_values = CHUNK_VALUES

    def __init__(self, kept: int) -> None:
        self._kept = kept
        self._places = np.arange(self.block_values, dtype=np.uint32)

    def size_bytes(self, count: int) -> int:
        blocks, rest = divmod(count, self.block_values)
        return _parts(count, self.block_values) * _HEADER_BYTES + 2 * (blocks * self._kept + self._of(rest))

    def encode_tile(self, values: Array, threshold: Threshold, data: Array) -> None:
        blocks = values.reshape(-1, min(values.size, self.block_values))
        width, records = blocks.shape[1], data.reshape(len(blocks), -1)
        # With its place in the low bits, each magnitude is unique, and a plain partition finds the places.
        ranks = blocks.view(np.uint32) & (0x7FFFFFFF ^ _PLACE_MASK)
        ranks |= self._places[:width]
        ranks.partition(first := width - self._of(width), axis=1)
        places = np.sort(ranks[:, first:] & _PLACE_MASK, axis=1)
        chosen = np.take_along_axis(blocks, places, axis=1)
        sizes = np.abs(chosen)
        least = sizes.min(axis=1)
        step = (sizes.max(axis=1) - least) / np.float32(7)
        steps = np.rint((sizes - least[:, None]) / np.maximum(step, np.float32(_TINY))[:, None])
        if (lost := ~np.isfinite(step)).any():
            least[lost], step[lost], steps[lost] = _not_finite(blocks[lost]), 0, 0
        numbers = records[:, :_HEADER_BYTES].view(np.float32)
        numbers[:, 0], numbers[:, 1] = least, step
        codes = places | steps.astype(np.uint32) << 12 | chosen.view(np.uint32) >> 31 << 15
        records[:, _HEADER_BYTES:].view(np.uint16)[:] = codes

    def decode_tile(self, data: Array, values: Array) -> None:
        blocks = values.reshape(-1, min(values.size, self.block_values))
        records = data.reshape(len(blocks), -1)
        numbers = records[:, :_HEADER_BYTES].copy().view(np.float32)
        codes = records[:, _HEADER_BYTES:].copy().view(np.uint16)
        if (places := codes & _PLACE_MASK).max() >= blocks.shape[1]:
            raise ProtocolError(f"a compressed value beyond the {blocks.shape[1]} of its block")
        least, step = numbers[:, :1], numbers[:, 1:]
        sizes = (codes >> 12 & 7).astype(np.float32) * step + least
        blocks[:] = 0
        np.put_along_axis(blocks, places, np.where(codes >> 15, -sizes, sizes), axis=1)
        if (lost := ~np.isfinite(least[:, 0])).any():
            blocks[lost] = least[lost]

    def _of(self, count: int) -> int:
        """How many values a block of `count` keeps."""
        return min(count, max(_KEPT_MIN, _parts(count * self._kept, self.block_values)))


def _fit_four_levels(places: Array) -> tuple[Array, Array, Array]:
    """Codes for the rows of `places`, and the lowest level and the step that fit them by least squares.

    Four levels that spanned the minimum and the maximum would be less accurate for most values than the two
    levels of 1-bit coding. These are about a standard deviation apart, which is best for a normal
    distribution.
    """
    count = np.float32(places.shape[1])
    mean = _sums(places) / count
    places -= mean[:, None]
    deviation = np.sqrt(_dots(places, places) / count)
    codes = places * (1 / np.maximum(deviation, np.float32(1e-6)))[:, None]
    codes += np.float32(1.5)
    np.rint(codes.clip(0, 3, out=codes), out=codes)
    total = _sums(codes)
    step = _dots(codes, places) / np.maximum(_dots(codes, codes) - total * total / count, np.float32(0.25))
    return codes, mean - step * total / count, step


def _parts(count: int, size: int) -> int:
    return -(-count // size)


def _sums(blocks: Array) -> Array:
    # Several times as fast as `sum`. Unlike BLAS, it starts no threads.
    sums: Array = np.einsum("ij->i", blocks)
    return sums


def _dots(left: Array, right: Array) -> Array:
    dots: Array = np.einsum("ij,ij->i", left, right)
    return dots


def _not_finite(blocks: Array) -> Array:
    """The one value that replaces a whole block if it holds Inf or NaN, or its header numbers overflow."""
    total = blocks.sum(axis=1)
    return np.where(np.isfinite(total), np.float32(np.inf), total)


CODECS: dict[Coding, Codec] = {
    Coding.FP16: _Float16(),
    Coding.BF16: _BFloat16(),
    Coding.THRESHOLD: _ThresholdQuantizer(),
    Coding.SIGN: _Sign(),
    Coding.LEVELS_2: _Levels(2),
    Coding.LEVELS_4: _Levels(4),
    Coding.LEVELS_8: _Levels(8),
    **{coding: _Largest(kept) for kept, coding in TOP_CODINGS.items()},
}
