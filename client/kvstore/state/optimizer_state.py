"""Gets and sets a key's optimizer state on the servers, in the form of torch's `optimizer.state[param]`."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from kvserver.core.worker.operations import Key
from kvserver.errors import Mismatch
from kvserver.wire.dtypes import Array, accumulator
from kvserver.wire.pages import Columns, Page
from kvserver.wire.update_rules import STATE_NAMES, state_needs
from kvstore.connection.engine import Engine
from kvstore.ops.scopes import Scopes
from kvstore.ops.stored.calls import wait_for_rounds
from kvstore.ops.stored.loads import load_pages
from kvstore.ops.stored.scans import Scan, scan
from kvstore.ops.tensors.conversion import to_array, to_tensor
from kvstore.state.worker_group import WorkerGroup, run_on_all_workers


def get(engine: Engine, key: Key) -> dict[str, Any]:
    def read(opened: Scan) -> dict[str, Any]:
        arrays: dict[str, Array] = {}
        for _, page in opened.pages():
            if not page.facts["optimizer"]:
                return {}
            arrays["step"] = np.array(page.facts["steps"], np.float32)
            for name in filter("value".__ne__, page.arrays):
                if name not in arrays:
                    arrays[name] = np.zeros(key.spec.shape, page.arrays[name].dtype)
                arrays[name].reshape(-1)[page.facts["start"] :][: page.size] = page.arrays[name]
        return {name: to_tensor(array) for name, array in arrays.items()}

    _check_shaped(key)
    wait_for_rounds(engine, [key])
    return scan(engine, [key], Columns.SAVED, read)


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
        new = _checked(key, optimizer, state())
        group.scopes[key.scope].reserve([], state_needs(new.facts["optimizer"], new.arrays))

        def replaced(opened: Scan) -> Iterator[tuple[Key, Page]]:
            for _, old in opened.pages():
                arrays = {name: one for name, one in old.arrays.items() if name in ("value", "master")}
                arrays |= {name: one[old.facts["start"] :][: old.size] for name, one in new.arrays.items()}
                yield key, Page(arrays, {**old.facts, **new.facts})

        def progress(done: int) -> None:
            group.progress(f"setting the optimizer state of {key}", done, key.size)

        scan(
            group.engine, [key], Columns.SAVED, lambda one: load_pages(group.engine, replaced(one), progress)
        )

    group.on_all(lambda: wait_for_rounds(group.engine, [key]))
    group.on_main(write)


def _checked(key: Key, optimizer: str, state: Mapping[str, Any]) -> Page:
    if not isinstance(state, Mapping):
        raise Mismatch(f"{key}: an optimizer's state is a dict, not a {type(state).__name__}")
    given = {name: value for name, value in state.items() if value is not None}
    if not given:
        return Page(facts={"optimizer": "", "steps": 0})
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
    return Page(arrays, {"optimizer": optimizer, "steps": int(steps)})
