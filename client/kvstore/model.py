"""MXNet's training helpers, for loops that were written against them.

`param_arrays[i]` and `grad_arrays[i]` are lists with one tensor for each device. An entry that is empty, or
starts with None, is skipped but keeps its index. Entry i is sent at priority −i.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kvserver.errors import Mismatch
from kvstore.store import KVStore

__all__ = ["initialize_kvstore", "update_params", "update_params_on_kvstore"]

Arrays = Sequence[Sequence[Any]]
Names = Sequence[int | str]


def initialize_kvstore(
    kvstore: KVStore,
    param_arrays: Arrays,
    arg_params: Mapping[Any, Any],
    param_names: Names,
    update_on_kvstore: bool,
) -> None:
    """Init each name from `arg_params`. With `update_on_kvstore`, also pull it into the parameters."""
    _check_lengths(param_arrays, param_names=param_names)
    indices = _present(param_arrays)
    names = [param_names[index] for index in indices]
    if missing := [name for name in names if name not in arg_params]:
        raise Mismatch(f"arg_params has no value for {missing[0]!r}")
    kvstore.init(names, [arg_params[name] for name in names])
    if update_on_kvstore:
        kvstore.pull(names, [list(param_arrays[index]) for index in indices], [-index for index in indices])


def update_params(
    param_arrays: Arrays,
    grad_arrays: Arrays,
    updater: Callable[[int, Any, Any], object],
    num_device: int,
    kvstore: KVStore | None = None,
    param_names: Names | None = None,
) -> None:
    """Sum the gradients in place through the store, then call `updater(i * num_device + j, grad, weight)`.

    Without `param_names`, the keys are the indices.
    """
    names = range(len(param_arrays)) if param_names is None else param_names
    _check_lengths(param_arrays, grad_arrays=grad_arrays, param_names=names)
    indices = _present(grad_arrays)
    for index in indices:
        if not len(grad_arrays[index]) == len(param_arrays[index]) <= num_device:
            raise Mismatch(
                f"entry {index} has {len(param_arrays[index])} parameters and {len(grad_arrays[index])} "
                f"gradients, for num_device={num_device}"
            )
    if kvstore is not None:
        gradients = [list(grad_arrays[index]) for index in indices]
        kvstore.pushpull(
            [names[index] for index in indices], gradients, priority=[-index for index in indices]
        )
    for index in indices:
        for device, (gradient, weight) in enumerate(
            zip(grad_arrays[index], param_arrays[index], strict=True)
        ):
            updater(index * num_device + device, gradient, weight)


def update_params_on_kvstore(
    param_arrays: Arrays,
    grad_arrays: Arrays,
    kvstore: KVStore,
    param_names: Names,
    aggregation_size: int | None = None,
) -> None:
    """Push the gradients, then pull the keys' new values into the parameters.

    With `aggregation_size` or `MXNET_UPDATE_AGGREGATION_SIZE`, the entries that have gradients are sent in
    batches of that size. Batch n, counted from 0, has priority −n · size.
    """
    _check_lengths(param_arrays, grad_arrays=grad_arrays, param_names=param_names)
    indices = _present(grad_arrays)
    size = _aggregation_size(aggregation_size)
    priorities = [-index if size is None else -(place - place % size) for place, index in enumerate(indices)]
    names = [param_names[index] for index in indices]
    step = size or max(len(indices), 1)
    handles = []
    for start in range(0, len(indices), step):
        batch = slice(start, start + step)
        gradients = [list(grad_arrays[index]) for index in indices[batch]]
        weights = [list(param_arrays[index]) for index in indices[batch]]
        handles.append(kvstore.push(names[batch], gradients, priorities[batch], async_op=True))
        handles.append(kvstore.pull(names[batch], weights, priorities[batch], async_op=True))
    for handle in handles:
        handle.wait()


def _present(arrays: Arrays) -> list[int]:
    return [
        index
        for index, entry in enumerate(arrays)
        if entry is not None and len(entry) and entry[0] is not None
    ]


def _check_lengths(param_arrays: Arrays, **others: Sequence[Any]) -> None:
    for name, other in others.items():
        if len(other) != len(param_arrays):
            raise Mismatch(f"param_arrays has {len(param_arrays)} entries, but {name} has {len(other)}")


def _aggregation_size(given: int | None) -> int | None:
    text = os.environ.get("MXNET_UPDATE_AGGREGATION_SIZE", "").strip() if given is None else str(given)
    if text and not (text.isdecimal() and int(text) > 0):
        raise Mismatch(f"the aggregation size must be a positive whole number, not {text!r}")
    return int(text) if text else None
