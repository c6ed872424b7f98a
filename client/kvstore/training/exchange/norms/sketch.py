"""Measures one worker's gradients before they are sent, so that the norm of their mean is known early.

The norm of a mean is at most the mean of the norms. That bound is loose when the gradients are mostly noise,
so there is also a sketch: all values are laid end to end, folded into rows of `WIDTH`, and the rows added up
with random signs that all workers share. The mean of the workers' sketches is the sketch of their mean, and
its norm estimates the true one with a relative standard deviation of 1/√(2·WIDTH), or 0.2%.
"""

import functools
import hashlib
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping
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

    def __init__(
        self, sizes: Mapping[Hashable, int], measures: Measures, first: int = 0, total: int = 0
    ) -> None:
        """`sizes` has the number of values of each gradient, in the same order on all workers.

        If those are one shard of a model, they begin at `first` among the `total` values of all shards.
        """
        self.measures = measures
        self.complete = True
        """False once a gradient came that cannot be measured."""
        # Small tensors often hold much of the norm. Side by side, they do not fold onto each other.
        order = sorted(sizes, key=sizes.__getitem__)
        starts = itertools.accumulate((sizes[which] for which in order), initial=first)
        self._starts = dict(zip(order, starts, strict=False))
        self._total = total or sum(sizes.values())
        self._width = sketch_width(self._total)
        # Second parts are measured separately, since a tied embedding has two for the same values.
        self._norms: dict[tuple[Hashable, bool], list[Tensor]] = {}
        self._sketches: dict[tuple[torch.device, bool], Tensor] = {}
        self._extremes: list[Tensor] = []

    def add(self, which: Hashable, gradient: Tensor, second: bool = False) -> None:
        """Measure a gradient, or one of its two parts. Another thread may add `second` parts meanwhile."""
        if type(gradient) is not Tensor or not gradient.is_floating_point():
            self.complete = False
            return
        sparse = gradient.is_sparse and gradient.sparse_dim() == 1
        if gradient.is_sparse:
            gradient = gradient.coalesce() if sparse else gradient.to_dense()
        values, start = gradient.values() if sparse else gradient, self._starts[which]
        if not values.numel():
            return
        if self.measures.overflow:
            self._extremes += torch.aminmax(values)
        norms = self._norms.setdefault((which, second or sparse), [])
        folds, norm_type = self.measures.sketch and not sparse, self.measures.norm_type
        if not values.is_cpu:  # There one kernel adds up any number of values accurately.
            norms.append(
                vector_norm(values, norm_type, dtype=torch.promote_types(values.dtype, torch.float32))
            )
        for place, block in _blocks(values.reshape(-1), start, self._width) if folds or values.is_cpu else ():
            if values.is_cpu:
                block = block.float()
                norms.append(vector_norm(block, norm_type))
            if folds:
                self._fold(block, *divmod(place, self._width), second)
        if self.measures.sketch and sparse:
            self._fold_rows(gradient.indices()[0], values.float(), start)

    def summary(self) -> Summary:
        """It waits for the gradients' devices."""
        norm_type = self.measures.norm_type
        fetched = iter(fetch_scalars([one for own in self._norms.values() for one in own]).tolist())
        whole: dict[Hashable, list[float]] = {}
        for (which, _), own in self._norms.items():
            whole.setdefault(which, []).append(_norm(itertools.islice(fetched, len(own)), norm_type))
        kinds = torch.zeros(2, self._width, dtype=torch.float32, device="cpu")
        for (_, second), sketch in self._sketches.items():
            kinds[int(second)] += sketch.cpu()
        # In order of size, since the order of measuring depends on timing.
        return Summary(
            norm=_norm(sorted(map(sum, whole.values())), norm_type),
            overflowed=not fetch_scalars(self._extremes).isfinite().all(),
            sketch=kinds.sum(0) if self.measures.sketch else None,
            squares=sum(sorted(norm * norm for parts in whole.values() for norm in parts)),
            sketched_squares=float(kinds.double().square().sum()),
        )

    def _fold(self, block: Tensor, row: int, column: int, second: bool) -> None:
        """`block` has whole rows, or is flat and lies within one row."""
        (signs, row_signs), sums = self._signs(block.device), self._sketch(block.device, second)
        if block.dim() == 1:
            sign = int(self._signs(torch.device("cpu"))[1].numpy()[row])
            stop = column + len(block)
            sums[column:stop].addcmul_(block, signs[row + column : row + stop], value=sign)
        else:
            signed = block * signs.as_strided(block.shape, (1, 1), row)
            sums.addmv_(signed.T.float(), row_signs[row : row + len(block)])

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
        return _random_signs(self._width, self._total // self._width + 1, device)

    def _sketch(self, device: torch.device, second: bool) -> Tensor:
        if (device, second) not in self._sketches:
            self._sketches[device, second] = torch.zeros(self._width, dtype=torch.float32, device=device)
        return self._sketches[device, second]


def _norm(values: Iterable[float], norm_type: float) -> float:
    with np.errstate(all="ignore"):
        return float(np.linalg.norm([0.0, *values], norm_type))


def sketch_width(values: int) -> int:
    """A model that fits in one row is its own sketch, so its estimate is exact."""
    return max(1, min(values, WIDTH))


def _block_values(values: Tensor, width: int) -> int:
    return width * (_CPU_BLOCK_ROWS if values.is_cpu else _GPU_BLOCK_ROWS)


def _blocks(values: Tensor, start: int, width: int) -> Iterator[tuple[int, Tensor]]:
    """Cut flat `values`, which begin at `start`, into matrices of whole rows and flat parts of one row."""
    done, most = 0, _block_values(values, width)
    while left := len(values) - done:
        column = (start + done) % width
        columns = min(width - column, left)
        count = min(left // width * width, most) if columns == width else columns
        block = values if count == len(values) else values[done : done + count]
        yield start + done, block.view(-1, width) if columns == width else block
        done += count


@functools.lru_cache(maxsize=16)
def _random_signs(width: int, rows: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """From a hash, so that they are the same under every version of torch, and after a resume."""
    bits = np.frombuffer(hashlib.shake_128(b"signs").digest(width + 2 * rows), np.uint8) & 1
    signs = torch.from_numpy(bits.astype(np.float32) * 2 - 1).to(device)
    return signs[:-rows], signs[-rows:]
