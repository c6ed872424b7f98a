"""Finds the tensors of one call that share memory, as tied gradients do."""

from typing import Any

import numpy as np

from kvstore.ops.pushpull.arguments import KeyArguments


def rows_sharing_memory(rows: KeyArguments) -> set[int]:
    """The rows whose value could be overwritten before it is sent, by their own result or another row's."""
    if len(rows.names) == 1 and (rows.outs[0] is rows.values[0] or rows.outs[0] is None):
        return set()
    if all(one is None for one in rows.outs) or all(one is None for one in rows.values):
        return set()
    spans: list[tuple[int, int, int]] = []
    for row, (value, out) in enumerate(zip(rows.values, rows.outs, strict=True)):
        for given in (value,) if out is value else (value, out):
            for tensor in given if type(given) is list else (given,):
                if span := _span(tensor):
                    spans.append((*span, row))
    spans.sort()
    shared, reach, reaching = set(), 0, 0
    for lo, hi, row in spans:
        if lo < reach:
            shared |= {row, reaching}
        if hi > reach:
            reach, reaching = hi, row
    return shared


def _span(tensor: Any) -> tuple[int, int] | None:
    """The address range of a dense tensor. None for anything else, which is validated elsewhere."""
    if isinstance(tensor, np.ndarray):
        start, strides = tensor.ctypes.data, tensor.strides
    else:
        try:
            start = tensor.data_ptr()
            if tensor.is_contiguous():
                return start, start + tensor.nbytes
            strides = tuple(stride * tensor.itemsize for stride in tensor.stride())
        except (AttributeError, RuntimeError):
            return None
    steps = [stride * (length - 1) for stride, length in zip(strides, tensor.shape, strict=True)]
    below, above = sum(min(step, 0) for step in steps), sum(max(step, 0) for step in steps)
    return start + below, start + above + tensor.itemsize
