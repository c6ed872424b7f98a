"""Measures one worker's gradients before they are sent, so that the norm of their mean is known early.

The norm of a mean is at most the mean of the norms. That bound is loose when the gradients are mostly noise,
so there is also a sketch: all values are laid end to end, folded into rows of `WIDTH`, and the rows added up
with random signs that all workers share. The mean of the workers' sketches is the sketch of their mean, and
its norm estimates the true one with a relative standard deviation of 1/√(2·WIDTH), or 0.2%.
"""

import functools
import hashlib
import itertools
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from kvstore.training.digests import fetch_scalars

WIDTH = 2**17 - 1  # A prime, so that the rows or columns of a matrix do not fold onto each other.
# On a CPU a block should fit in the cache. On a GPU it should be worth a kernel launch.
_CPU_BLOCK_ROWS, _GPU_BLOCK_ROWS = 4, 64


class Measures(NamedTuple):
    """What to measure in a round."""

    norm_type: float = 2.0
    sketch: bool = False
    overflow: bool = False


class Summary(NamedTuple):
    norm: float
    """At least the norm of this worker's gradient, and equal to it unless a gradient came in two parts."""
    overflowed: bool
    sketch: Tensor | None
    squares: float
    sketched_squares: float
    """The sketch's estimate of `squares`. Their ratio corrects the estimate for the mean."""


class LocalNorms:
    """One round's measurements. It only queues work on the gradients' devices until `summary`."""

    def __init__(self, sizes: Mapping[Hashable, int], measures: Measures) -> None:
        """`sizes` has the number of values of each gradient, in the same order on all workers."""
        self.measures = measures
        self.complete = True
        """False once a gradient came that cannot be measured."""
        # Small tensors often hold much of the norm. Side by side, they do not fold onto each other.
        order = sorted(sizes, key=sizes.__getitem__)
        starts = itertools.accumulate((sizes[which] for which in order), initial=0)
        self._starts = dict(zip(order, starts, strict=False))
        self._total = sum(sizes.values())
        self._width = sketch_width(self._total)
        # Dense and sparse parts are measured separately, since a tied embedding has both for the same values.
        self._norms: dict[tuple[Hashable, bool], list[Tensor]] = {}
        self._sketches: dict[tuple[torch.device, bool], Tensor] = {}
        self._extremes: list[Tensor] = []

    def add(self, which: Hashable, gradient: Tensor) -> None:
        """Measure a gradient, or a part that will be added to it. Each may have a dense and a sparse part."""
        if type(gradient) is not Tensor or not gradient.is_floating_point():
            self.complete = False
            return
        sparse = gradient.is_sparse and gradient.sparse_dim() == 1
        gradient = gradient.coalesce() if sparse else gradient.to_dense()
        values = (gradient.values() if sparse else gradient).reshape(-1)
        if not values.numel():
            return
        if self.measures.overflow:
            self._extremes += torch.aminmax(values)
        norms = self._norms.setdefault((which, sparse), [])
        for start, block in _blocks(values, self._starts[which], self._width):
            block = block.float()
            norms.append(vector_norm(block, self.measures.norm_type))
            if self.measures.sketch and not sparse:
                self._fold(block, *divmod(start, self._width))
        if self.measures.sketch and sparse:
            self._fold_rows(gradient.indices()[0], gradient.values().float(), self._starts[which])

    def summary(self) -> Summary:
        norm_type, parts = self.measures.norm_type, list(self._norms)
        norms = fetch_scalars(
            [vector_norm(torch.stack(self._norms[part]), norm_type) for part in parts]
        ).double()
        whole: dict[Hashable, float] = {}
        for (which, _), norm in zip(parts, norms.tolist(), strict=True):
            whole[which] = whole.get(which, 0.0) + norm
        kinds = torch.zeros(2, self._width, dtype=torch.float32, device="cpu")
        for (_, sparse), sketch in self._sketches.items():
            kinds[int(sparse)] += sketch.cpu()
        return Summary(
            norm=float(np.linalg.norm([0.0, *whole.values()], norm_type)),
            overflowed=not fetch_scalars(self._extremes).isfinite().all(),
            sketch=kinds.sum(0) if self.measures.sketch else None,
            squares=float(norms.square().sum()),
            sketched_squares=float(kinds.double().square().sum()),
        )

    def _fold(self, block: Tensor, row: int, column: int) -> None:
        (rows, columns), (signs, row_signs) = block.shape, self._signs(block.device)
        signed = block * signs[row + column :].unfold(0, columns, 1)[:rows]
        sums = self._sketch(block.device, False)[column : column + columns]
        sums.addmv_(signed.T, row_signs[row : row + rows])

    def _fold_rows(self, ids: Tensor, values: Tensor, start: int) -> None:
        signs, row_signs = self._signs(values.device)
        values = values.reshape(len(ids), -1)
        offsets = torch.arange(start, start + values.shape[1], device=ids.device)
        count = max(1, _block_values(values, self._width) // values.shape[1])
        for some_ids, some in zip(ids.split(count), values.split(count), strict=True):
            places = (some_ids[:, None] * values.shape[1] + offsets).view(-1)
            rows = places // self._width
            columns = places - rows * self._width
            signed = some.reshape(-1) * signs.take(rows + columns) * row_signs.take(rows)
            # Each of these adds in a fixed order on only one kind of device.
            if signed.is_cpu:
                self._sketch(values.device, True).index_add_(0, columns, signed)
            else:
                self._sketch(values.device, True).index_put_((columns,), signed, accumulate=True)

    def _signs(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The value in row r and column c has the sign `first[r + c] * second[r]`."""
        rows = self._total // self._width + 1
        signs = _random_signs(self._width + 2 * rows, device)
        return signs[:-rows], signs[-rows:]

    def _sketch(self, device: torch.device, sparse: bool) -> Tensor:
        if (device, sparse) not in self._sketches:
            self._sketches[device, sparse] = torch.zeros(self._width, dtype=torch.float32, device=device)
        return self._sketches[device, sparse]


def sketch_width(values: int) -> int:
    """A model that fits in one row is its own sketch, so its estimate is exact."""
    return max(1, min(values, WIDTH))


def _block_values(values: Tensor, width: int) -> int:
    return width * (_CPU_BLOCK_ROWS if values.is_cpu else _GPU_BLOCK_ROWS)


def _blocks(values: Tensor, start: int, width: int) -> Iterator[tuple[int, Tensor]]:
    """Cut flat `values`, which begin at `start`, into matrices of whole rows or of part of one row."""
    done, most = 0, _block_values(values, width)
    while left := len(values) - done:
        column = (start + done) % width
        columns = min(width - column, left)
        count = min(left // width * width, most) if columns == width else columns
        yield start + done, values[done : done + count].view(-1, columns)
        done += count


@functools.lru_cache(maxsize=16)
def _random_signs(count: int, device: torch.device) -> Tensor:
    """From a hash, so that they are the same under every version of torch, and after a resume."""
    bits = np.frombuffer(hashlib.shake_128(b"signs").digest(count), np.uint8) & 1
    return torch.from_numpy(bits.astype(np.float32) * 2 - 1).to(device)
