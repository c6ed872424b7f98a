"""Gets and sets a key's optimizer state on the servers, in the form of torch's `optimizer.state[param]`."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kvserver.core.worker.operations import Key
from kvserver.errors import Mismatch
from kvserver.wire.dtypes import Array, accumulator
from kvserver.wire.payloads import StoredState
from kvserver.wire.update_rules import STATE_NAMES, state_needs
from kvstore.connection.engine import Engine
from kvstore.ops.scopes import Scopes
from kvstore.ops.stored.stored_state import PART_VALUES, read_state, settle, write_state
from kvstore.ops.tensors.conversion import to_array, to_tensor
from kvstore.state.worker_group import WorkerGroup, run_on_all_workers


def get(engine: Engine, key: Key) -> dict[str, Any]:
    _check_shaped(key)
    settle(engine, [key])
    arrays: dict[str, Array] = {}
    steps = done = 0
    while done < key.size:
        for part in read_state(engine, key, done, done + PART_VALUES):
            if not part.optimizer:
                return {}
            steps, count = part.steps, part.arrays.pop("value").size
            for name, array in part.arrays.items():
                if name not in arrays:
                    arrays[name] = np.zeros(key.size, array.dtype)
                arrays[name][done : done + count] = array
            done += count
    shape = key.spec.shape
    shaped = {name: array[: math.prod(shape)].reshape(shape) for name, array in arrays.items()}
    return {name: to_tensor(one) for name, one in {"step": np.array(steps, np.float32), **shaped}.items()}


def put(scopes: Scopes, key: Key, optimizer: str, state: Callable[[], Mapping[str, Any]]) -> None:
    """Replace a key's optimizer state. All workers call it, and only the main worker calls `state`."""
    _check_shaped(key)
    run_on_all_workers(
        scopes, key.scope, "set_optimizer_state", lambda group: _put(group, key, optimizer, state)
    )


def _check_shaped(key: Key) -> None:
    if key.spec.hashed:
        raise Mismatch(f"{key} is a hashed table, whose optimizer state only a checkpoint can hold")


def _put(group: WorkerGroup, key: Key, optimizer: str, state: Callable[[], Mapping[str, Any]]) -> None:
    def write() -> None:
        new, done = _checked(key, optimizer, state()), 0
        needs = state_needs(new.optimizer, new.arrays)
        group.scopes[key.scope].reserve([], needs)
        while done < key.size:
            for old in read_state(group.engine, key, done, done + PART_VALUES):
                count = old.arrays["value"].size
                arrays = {name: one for name, one in old.arrays.items() if name in ("value", "master")}
                arrays.update({name: array[done : done + count] for name, array in new.arrays.items()})
                write_state(group.engine, key, done, new._replace(arrays=arrays))
                done += count
            group.progress(f"setting the optimizer state of {key}", done, key.size)

    group.on_all(lambda: settle(group.engine, [key]))
    group.on_main(write)


def _checked(key: Key, optimizer: str, state: Mapping[str, Any]) -> StoredState:
    if not isinstance(state, Mapping):
        raise Mismatch(f"{key}: an optimizer's state is a dict, not a {type(state).__name__}")
    given = {name: value for name, value in state.items() if value is not None}
    if not given:
        return StoredState("", 0, {})
    if optimizer not in STATE_NAMES:
        raise Mismatch(f"{key}: its scope has no optimizer to take a state. Call set_optimizer first.")
    # Torch's SGD has no step count. That it has a state shows only that it has stepped.
    steps = float(given.pop("step", 1 if optimizer == "sgd" else math.nan))
    if not (steps.is_integer() and 0 <= steps < 2**63):
        raise Mismatch(f"{key}: the state needs a whole number as its 'step', and has {state.get('step')!r}")
    wide = accumulator(key.dtype)
    names = {*STATE_NAMES[optimizer], "master"}
    arrays = {}
    for name, value in given.items():
        if name not in names:
            raise Mismatch(f"{key}: {optimizer} keeps no {name!r}. It has step, {', '.join(sorted(names))}.")
        array = to_array(value)
        if array.shape != key.spec.shape:
            raise Mismatch(f"{key}: expected {name!r} of shape {key.spec.shape}, got {array.shape}")
        arrays[name] = array.astype(wide, copy=False).ravel() if array.size else np.zeros(1, wide)
    return StoredState(optimizer, int(steps), arrays)
