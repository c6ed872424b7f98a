"""Writes keys and published models to one safetensors file, holding one of them at a time where it can."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from kvserver.checkpoint.tensor_files import file_header, item_bytes
from kvserver.errors import KVStoreError, Mismatch
from kvstore.ops.tensors import is_sparse
from kvstore.state.serialization import dtype_name, raw_bytes

logger = logging.getLogger("kvstore")


class Exported(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    read: Callable[[], Any]


def tensors_in(state: Any, prefix: str = "") -> Iterator[Exported]:
    """The dense tensors of a state dict. Names of nested dicts are joined by dots."""
    if isinstance(state, Mapping):
        for name, value in state.items():
            yield from tensors_in(value, f"{prefix}.{name}" if prefix else str(name))
    elif hasattr(state, "dtype") and not is_sparse(state):
        value = state.detach() if hasattr(state, "detach") else state[...]
        yield Exported(prefix, dtype_name(value), tuple(value.shape), value.nbytes, lambda: value)
    else:
        logger.warning("%r is no dense tensor, and is left out", prefix)


def write_safetensors(path: Path, tensors: list[Exported]) -> None:
    """The file appears whole, or not at all."""
    names = {"__metadata__"}
    for tensor in tensors:
        if tensor.name in names:
            raise Mismatch(
                f"the file cannot have the name {tensor.name!r} again. Export fewer keys at a time."
            )
        names.add(tensor.name)
    tensors = sorted(tensors, key=lambda tensor: -item_bytes(tensor.dtype))
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("wb") as file:
            file.write(file_header(tensor[:4] for tensor in tensors))
            for tensor in tensors:
                value = tensor.read()
                if (dtype_name(value), tuple(value.shape)) != (tensor.dtype, tensor.shape):
                    raise Mismatch(f"{tensor.name!r} was replaced during the export. Try again.")
                file.write(raw_bytes(value).data)
        draft.replace(path)
    except OSError as error:
        if isinstance(error, KVStoreError):
            raise
        raise KVStoreError(f"cannot write {path}: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)
