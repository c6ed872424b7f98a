"""Serializes nested Python data to JSON plus a list of arrays, and back, exactly and without pickle.

None, bools, text, lists and ordinary numbers are plain JSON. Everything else is `{kind: payload}`.
"""

import collections
import hashlib
import math
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kvserver.errors import Mismatch
from kvserver.wire.dtypes import DTYPE_NAMES, Array, dtype_named
from kvstore.torch_internals import internals

_DEPTH_MAX = 64
_SURROGATE = re.compile("[\ud800-\udfff]")
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"dict": dict, "Counter": collections.Counter}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (bool, int, float, str, list, dict, set)}
_KINDS = {kind: name for name, kind in {**_SEQUENCES, **_MAPPINGS}.items()}


class TableName(str):
    """A table's placeholder in a `state_dict()`. Only `save_checkpoint`, which adds the rows, can save it."""

    __slots__ = ()

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError(
            f"this state_dict() lacks the table {str(self)!r}, whose rows are on the servers. Save the model "
            "with kv.save_checkpoint(path), or export the rows with read_rows(ids). For the rest of the "
            "model alone, save or copy dict(state_dict)."
        )


class LazyTensor(NamedTuple):
    """A placeholder for an array, or for a tensor in a decoded value, that is read only when needed."""

    read: Callable[[], Any]


class SerializedState:
    """An encoded value. It refers to the value's tensors, which must not change while it is in use."""

    def __init__(self, value: Any, where: str) -> None:
        """`where` names the value in errors."""
        self.arrays: list[Any] = []
        self._numbers: dict[object, int] = {}
        self.json = self._encode(value, (where,))

    def _encode(self, value: Any, path: tuple[Any, ...]) -> Any:
        kind = type(value)
        if value is None or kind is bool:
            return value
        if kind is int:
            return value if abs(value) <= 2**53 else {"int": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind is TableName:
            return self._encode(str(value), path)
        if kind is str:
            # JSON would join two lone surrogates into one character.
            return {"str": list(map(ord, value))} if _SURROGATE.search(value) else value
        if len(path) > _DEPTH_MAX:
            raise _refusal(path[:4], f"it contains itself, or is nested more than {_DEPTH_MAX} deep")
        if kind is list:
            return self._items(value, path)
        if kind in _KINDS:
            return {_KINDS[kind]: (self._pairs if isinstance(value, dict) else self._items)(value, path)}
        if kind is collections.OrderedDict:
            # A module's state_dict keeps the versions of its layers in an attribute.
            return {"OrderedDict": [self._pairs(value, path), self._pairs(vars(value), path)]}
        if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
            return {"defaultdict": [self._pairs(value, path), value.default_factory.__name__]}
        if kind is collections.deque:
            return {"deque": [self._items(value, path), value.maxlen]}
        if kind is complex:
            return {"complex": self._items((value.real, value.imag), path)}
        if kind in (bytes, bytearray):
            return {kind.__name__: self._add(np.frombuffer(value, np.uint8))}
        if kind is np.ndarray or isinstance(value, np.generic):
            return self._numpy(value, path)
        return self._torch(value, path)

    def _items(self, items: Any, path: tuple[Any, ...]) -> list[Any]:
        return [self._encode(item, (*path, place)) for place, item in enumerate(items)]

    def _pairs(self, mapping: Any, path: tuple[Any, ...]) -> list[Any]:
        return [[self._encode(one, (*path, key)) for one in (key, item)] for key, item in mapping.items()]

    def _numpy(self, value: Any, path: tuple[Any, ...]) -> Any:
        array = np.asarray(value)
        if array.dtype.kind not in "biufcSUMm" and array.dtype.name != "bfloat16":
            raise _refusal(path, f"it is a NumPy array of {array.dtype}")
        dtype = array.dtype.name if array.dtype.name == "bfloat16" else array.dtype.str
        entry = {"array": self._add(array), "dtype": dtype, "shape": list(array.shape)}
        return {"ndarray" if array is value else "scalar": entry}

    def _torch(self, value: Any, path: tuple[Any, ...]) -> Any:
        torch: Any = sys.modules.get("torch")
        if torch is not None and type(value) is torch.Size:
            return {"torch.Size": list(value)}
        if torch is not None and type(value) in (torch.dtype, torch.device):
            return {f"torch.{type(value).__name__}": str(value).removeprefix("torch.")}
        if torch is None or not (type(value) is torch.Tensor or isinstance(value, torch.nn.Parameter)):
            raise _refusal(path, f"its type is {type(value).__module__}.{type(value).__qualname__}")
        if torch.nn.parameter.is_lazy(value) or value.is_meta or value.is_nested or value.is_quantized:
            raise _refusal(path, "it is an uninitialised, meta, nested or quantized tensor")
        tensor, shape = value.detach(), list(value.shape)
        if tensor.is_sparse:
            parts = self._items(internals.sparse_parts(tensor), path)
            return {"sparse": [*parts, shape, tensor.is_coalesced()]}
        if tensor.layout is not torch.strided or type(tensor) is not torch.Tensor:
            raise _refusal(path, f"it is a {type(tensor).__name__} of layout {tensor.layout}")
        number = self._add(tensor, identity_of(tensor))
        entry = {"array": number, "dtype": dtype_name(tensor), "shape": shape, "grad": value.requires_grad}
        if (order := _order_in_memory(tensor)) != sorted(order):
            entry["order"] = order
        return {"tensor" if type(value) is torch.Tensor else "parameter": entry}

    def _add(self, array: Any, identity: object = None) -> int:
        """Add an array and return its index. Tensors with one `identity` are stored once, and stay tied."""
        number = self._numbers.setdefault(identity or object(), len(self.arrays))
        if number == len(self.arrays):
            self.arrays.append(array)
        return number


def identity_of(array: Any) -> object:
    """A key that is equal for tensors that are identical views of the same memory."""
    if isinstance(array, np.ndarray):
        return object()
    view = array.dtype, array.shape, array.stride(), array.is_conj(), array.is_neg()
    return array.device, array.data_ptr(), view


def _order_in_memory(tensor: Any) -> list[int]:
    """A tensor's dimensions, outermost first, as in (0, 2, 3, 1) for channels last."""
    strides, order = tensor.stride(), list(range(tensor.dim()))
    if 0 in strides or not tensor.numel():
        return order
    return sorted(order, key=lambda axis: (-strides[axis], tensor.size(axis) == 1))


def digest_of(array: Any) -> str:
    return hashlib.sha256(raw_bytes(array).data).hexdigest()


def dtype_name(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.")


def raw_bytes(array: Any) -> Array:
    """The bytes of an array or tensor, in row-major order. They may share its memory."""
    if not array.nbytes:
        return np.empty(0, np.uint8)
    if isinstance(array, np.ndarray):
        return array.ravel().view(np.uint8)
    flat = array.cpu().resolve_conj().resolve_neg().contiguous().view(-1)
    # A single value counts as contiguous whatever its stride, but cannot be viewed as bytes then.
    data: Array = flat.as_strided(flat.shape, (1,)).view(sys.modules["torch"].uint8).numpy()
    return data


def decode(node: Any, arrays: Sequence[Array | LazyTensor]) -> Any:
    """Rebuild a value from `SerializedState.json` and the `raw_bytes` of its arrays.

    It shares their memory, except for tensors that were not in row-major order, which get their order back.
    """
    return _decode(node, arrays, {})


def _decode(node: Any, arrays: Sequence[Array | LazyTensor], reordered: dict[int, Any]) -> Any:
    """`reordered` has the copies made so far, by their array, so that tied tensors stay tied."""
    if isinstance(node, list):
        return [_decode(item, arrays, reordered) for item in node]
    if not isinstance(node, dict):
        return node
    ((kind, payload),) = node.items()
    if isinstance(payload, dict):
        data = arrays[payload["array"]]
        if kind in ("ndarray", "scalar"):
            return _array(kind, payload, _now(data))
        if isinstance(data, LazyTensor) and kind == "tensor":
            return LazyTensor(lambda: _tensor(kind, payload, _now(data), {}))
        return _tensor(kind, payload, _now(data), reordered)
    if kind in ("bytes", "bytearray"):
        return (bytes if kind == "bytes" else bytearray)(_now(arrays[payload]).data)
    return _BUILDERS.get(kind, lambda plain: _torch_object(kind, plain))(_decode(payload, arrays, reordered))


def _now(value: Any) -> Any:
    return value.read() if isinstance(value, LazyTensor) else value


def _ordered(payload: list[Any]) -> Any:
    mapping = collections.OrderedDict(payload[0])
    vars(mapping).update(payload[1])
    return mapping


_BUILDERS: dict[str, Callable[[Any], Any]] = {
    **_SEQUENCES,
    "dict": dict,
    "Counter": lambda pairs: collections.Counter(dict(pairs)),
    "OrderedDict": _ordered,
    "defaultdict": lambda payload: collections.defaultdict(_FACTORIES[payload[1]], payload[0]),
    "deque": lambda payload: collections.deque(*payload),
    "complex": lambda parts: complex(*parts),
    "int": lambda text: int(text, 16),
    "float": float,
    "str": lambda points: "".join(map(chr, points)),
}


def _array(kind: str, entry: dict[str, Any], data: Array) -> Any:
    dtype = dtype_named(entry["dtype"]) if entry["dtype"] in DTYPE_NAMES else np.dtype(entry["dtype"])
    if dtype.hasobject:
        raise ValueError("an array of objects")
    array = data.view(dtype).reshape(entry["shape"]) if data.size else np.zeros(entry["shape"], dtype)
    return array if kind == "ndarray" else array[()]


def _tensor(kind: str, entry: dict[str, Any], data: Array, reordered: dict[int, Any]) -> Any:
    import torch

    dtype = _torch_object("torch.dtype", entry["dtype"])
    flat = torch.from_numpy(data).view(dtype) if data.size else torch.empty(0, dtype=dtype, device="cpu")
    tensor = flat.reshape(entry["shape"])
    if "order" in entry:
        if (number := entry["array"]) not in reordered:
            empty = torch.empty_permuted(entry["shape"], entry["order"], dtype=dtype, device="cpu")
            reordered[number] = empty.copy_(tensor)
        tensor = reordered[number]
    tensor = tensor.detach()
    if kind == "parameter":
        return torch.nn.Parameter(tensor, entry["grad"])
    return tensor.requires_grad_(entry["grad"])


def _torch_object(kind: str, payload: Any) -> Any:
    import torch

    if kind == "sparse":
        return torch.sparse_coo_tensor(
            *map(_now, payload[:3]), device="cpu", is_coalesced=payload[3], check_invariants=True
        )
    if kind == "torch.dtype" and isinstance(dtype := vars(torch).get(payload), torch.dtype):
        return dtype
    if kind in ("torch.Size", "torch.device"):
        return (torch.Size if kind == "torch.Size" else torch.device)(payload)
    raise ValueError(f"unknown {kind} {payload!r:.80}")


def _refusal(path: tuple[Any, ...], problem: str) -> Mismatch:
    where = path[0] + "".join(f"[{step!r:.80}]" for step in path[1:])
    return Mismatch(
        f"{where} would not come back unchanged if saved: {problem}. Use tensors, arrays, None, numbers, "
        "text, bytes, and Python's own containers of them."
    )
