"""Lays a state dict out as one array of bytes, and gets it out again.

The tensors come first, and then a JSON text of everything else, and its length. So the tensors stay in
place from one version to the next, whatever becomes of the text.
"""

import copy
import itertools
import json
import struct
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from kvserver.errors import Mismatch
from kvserver.wire.dtypes import Array
from kvstore.ops.tensors.conversion import is_torch, to_array, to_tensor
from kvstore.state.loading import holds_values, load_unwrapped, unfillable, writing_to
from kvstore.state.serialization import SerializedState, TableName, decode, raw_bytes
from kvstore.state.unwrapping import renamed_for, unwrap, unwrapped_state
from kvstore.torch_internals import internals

_ALIGNMENT = 64
_TEXT_ALIGNMENT = 4096
_LENGTH = struct.Struct("<Q")


class PackedState:
    """It refers to the tensors, which must not change while it is in use."""

    def __init__(self, state: Any, where: str) -> None:
        state = unwrapped_state(state) if hasattr(state, "state_dict") else state
        if not isinstance(state, Mapping):
            raise Mismatch(f"{where}: expected a state_dict or a module, got a {type(state).__name__}")
        for path, layer in internals.layer_metadata(state).items():
            if any(isinstance(value, TableName) for value in layer.values()):
                raise Mismatch(
                    f"{where}: {path!r} is a table, whose rows are on the servers. For the rest, publish "
                    "dict(net.state_dict()) of the unwrapped model, and read rows with row_sparse_pull."
                )
        serialized = SerializedState(state, where)
        self._arrays = serialized.arrays
        sizes = [array.nbytes for array in self._arrays]
        self._starts = _starts(sizes)
        text = json.dumps({"value": serialized.json, "sizes": sizes}, separators=(",", ":")).encode()
        text += b" " * (-(len(text) + _LENGTH.size) % _TEXT_ALIGNMENT)
        self._text = np.frombuffer(text + _LENGTH.pack(len(text)), np.uint8)
        self.size_bytes = self._starts[-1] + self._text.size

    def parts(self) -> Iterator[tuple[int, Array]]:
        """Each part's offset and bytes, padded to an even length. GPU tensors are copied one at a time."""
        for start, array in zip(self._starts, self._arrays, strict=False):
            data = raw_bytes(array)
            yield start, np.append(data, np.uint8(0)) if data.size % 2 else data
        yield self._starts[-1], self._text


def unpack(data: Array, into: Any, where: str) -> Any:
    """Return the state dict in `data`, in memory of its own or in that of `into`."""
    (length,) = _LENGTH.unpack(data[-_LENGTH.size :].tobytes())
    text = json.loads(data[-_LENGTH.size - length : -_LENGTH.size].tobytes())
    sizes = text["sizes"]
    arrays = [data[start : start + size] for start, size in zip(_starts(sizes), sizes, strict=False)]
    if into is None:
        return decode(text["value"], [array.copy() for array in arrays])
    state = decode(text["value"], arrays)
    is_module = hasattr(into, "load_state_dict")
    own = unwrap(into).state_dict() if is_module else into
    state = renamed_for(state, own, unwrap(into))
    _check_fit(state, own, where, may_add=not is_module)
    # Only the tensors that `into` has are copied by the load. It would keep anything else as it is.
    fresh = {name: copy.deepcopy(one) for name, one in state.items() if not holds_values(own.get(name))}
    filled = {name: _of_kind(own[name], one) for name, one in state.items() if name not in fresh}
    if is_module:
        state.update(fresh | filled)
        load_unwrapped(into, state)
        return unwrapped_state(into)
    with writing_to(into.values()):
        for name, source in filled.items():
            if is_torch(source):
                into[name].detach().copy_(source)
            else:
                into[name][...] = source
    into.update(fresh)
    return into


def check_into(into: Any) -> None:
    if not (into is None or hasattr(into, "load_state_dict") or isinstance(into, MutableMapping)):
        raise Mismatch(f"into must be a module or a dict, not a {type(into).__name__}")


def _check_fit(state: Mapping[Any, Any], own: Mapping[Any, Any], where: str, *, may_add: bool) -> None:
    """A load that failed halfway would leave a mix of two versions."""
    for name in itertools.chain(own, () if may_add else state):
        if name not in state or name not in own:
            problem = f"only {'the published one' if name in state else 'into'} has {name!r}"
        elif holds_values(own[name]) and _shape(own[name]) != _shape(state[name]):
            problem = f"{name!r} has shape {_shape(state[name])}, and in into {_shape(own[name])}"
        elif problem := unfillable(own[name], state[name]):
            problem = f"{name!r} in into {problem}"
        else:
            continue
        raise Mismatch(f"{where} does not fit: {problem}. Nothing was changed.")


def _starts(sizes: list[int]) -> list[int]:
    return list(itertools.accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0))


def _shape(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape) if holds_values(value) else None


def _of_kind(target: Any, source: Any) -> Any:
    """`source` as an array or as a tensor, whichever `target` is."""
    if isinstance(target, np.ndarray):
        return to_array(source)
    return to_tensor(to_array(source)) if isinstance(source, np.ndarray) else source.detach()
