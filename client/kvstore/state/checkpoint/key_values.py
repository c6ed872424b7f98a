"""Streams keys between the servers and a checkpoint's files, overlapping transfers with file I/O."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Any, TypeVar

import numpy as np

from kvserver.checkpoint.tensor_files import Progress, TensorReader, TensorWriter
from kvserver.core.worker.operations import Key
from kvserver.wire.dtypes import dtype_named
from kvserver.wire.keys import Spec
from kvserver.wire.payloads import StoredState
from kvserver.wire.update_rules import state_needs
from kvstore.connection.engine import Engine
from kvstore.ops.pushpull.keyspace import Keyspace
from kvstore.ops.stored.stored_state import PART_VALUES, PendingRead, Span, begin_read, begin_write
from kvstore.ops.tensors.conversion import NUMPY

T = TypeVar("T")
ManifestPart = dict[str, Any]
"""A span of a key, as the manifest lists it."""
BeginRead = Callable[[Engine, list[Span]], PendingRead]

_BATCH_SPANS_MAX = 1024


def save_keys(
    engine: Engine, keys: list[Key], writer: TensorWriter, progress: Progress, begin: BeginRead = begin_read
) -> list[list[ManifestPart]]:
    """Return each key's parts. A key that could not be read whole gets none."""
    counts = Counter[Key]()
    numbers = {key: number for number, key in enumerate(keys)}
    parts: list[list[ManifestPart]] = [[] for _ in keys]
    done, total = 0, sum(key.size for key in keys)
    for (key, start, _), states in _read(engine, keys, begin):
        for state in _merged(states):
            count, tensors = state.arrays["value"].size, {}
            for slot, array in state.arrays.items():
                place = writer.add(
                    f"key.{numbers[key]}.{slot}.{start}", array.dtype.name, array.view(np.uint8)
                )
                tensors[slot] = [array.dtype.name, *place]
            parts[numbers[key]].append(
                {"start": start, "optimizer": state.optimizer, "steps": state.steps, "tensors": tensors}
            )
            start, done = start + count, done + count
            counts[key] += count
        progress(done, total)
    return [own if counts[key] == key.size else [] for key, own in zip(keys, parts, strict=True)]


def manifest_entry(key: Key, scope: list[str], parts: list[ManifestPart]) -> dict[str, Any]:
    return {"scope": scope, **key.spec._asdict(), "numpy": key.place is NUMPY, "parts": parts}


def spec_of(entry: dict[str, Any]) -> Spec:
    return Spec(entry["name"], entry["dtype"], tuple(entry["shape"]), entry["sparse"])


def reserve_state(keys: Keyspace, entry: dict[str, Any]) -> None:
    """Raise if servers with a memory limit lack room for a saved key's optimizer state."""
    for part in entry["parts"]:
        if any(needs := state_needs(part["optimizer"], part["tensors"])):
            keys.reserve([], needs)


def load_keys(
    engine: Engine, keys: dict[Key, list[ManifestPart]], reader: TensorReader, progress: Progress
) -> None:
    def state(part: ManifestPart) -> StoredState:
        arrays = {
            slot: reader.tensors(file)[name].view(dtype_named(dtype))
            for slot, (dtype, file, name) in part["tensors"].items()
        }
        return StoredState(part["optimizer"], part["steps"], arrays)

    states = ((key, part["start"], state(part)) for key, parts in keys.items() for part in parts)
    done, total = 0, sum(key.size for key in keys)
    waits: list[Callable[[], None]] = []
    try:
        for batch, count in _batches(states, lambda item: item[2].arrays["value"].size):
            waits.append(begin_write(engine, batch))
            if len(waits) > 1:
                waits.pop(0)()
            progress(done := done + count, total)
    finally:
        for wait in waits:
            wait()


def _read(engine: Engine, keys: list[Key], begin: BeginRead) -> Iterator[tuple[Span, list[StoredState]]]:
    spans = (
        Span(key, start, min(start + PART_VALUES, key.size))
        for key in keys
        for start in range(0, key.size, PART_VALUES)
    )
    batch: list[Span] = []
    finish: PendingRead = list
    for following, _ in _batches(spans, lambda span: span.stop - span.start):
        finish_following = begin(engine, following)
        yield from zip(batch, finish(), strict=True)
        batch, finish = following, finish_following
    yield from zip(batch, finish(), strict=True)


def _merged(states: list[StoredState]) -> Iterator[StoredState]:
    """Join the parts of several servers, so that the files do not show where the key was cut."""
    for _, group in groupby(states, lambda state: (state.optimizer, state.steps, set(state.arrays))):
        first, *others = run = list(group)
        joined = {name: np.concatenate([one.arrays[name] for one in run]) for name in first.arrays if others}
        yield first._replace(arrays=joined or first.arrays)


def _batches(items: Iterable[T], size: Callable[[T], int]) -> Iterator[tuple[list[T], int]]:
    """Group items into batches, so that small keys do not cost a round trip each."""
    batch, count = [], 0
    for item in items:
        batch.append(item)
        count += size(item)
        if count >= PART_VALUES or len(batch) == _BATCH_SPANS_MAX:
            yield batch, count
            batch, count = [], 0
    if batch:
        yield batch, count
