"""Writes and reads flat arrays as safetensors files of bounded size, with the I/O on a helper thread.

The safetensors library is not used: it copies what it writes, and cannot read bfloat16 into NumPy. The format
is only a length, a JSON header and the bytes.
"""

import functools
import json
import struct
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from kvserver import background
from kvserver.checkpoint.storage import Location
from kvserver.errors import CheckpointError
from kvserver.limits import MIB
from kvserver.wire.dtypes import Array

FILE_BYTES = 16 * MIB
"""A file is closed once it has this much."""
_TENSORS_MAX = 50_000
_LENGTH = struct.Struct("<Q")

# Each dtype's safetensors name and item size. Complex values are stored as pairs of floats, and dtypes that
# are not listed as bytes.
_DTYPES = {
    "float64": ("F64", 8), "float32": ("F32", 4), "float16": ("F16", 2), "bfloat16": ("BF16", 2),
    "complex128": ("F64", 8), "complex64": ("F32", 4), "bool": ("BOOL", 1),
    "int64": ("I64", 8), "int32": ("I32", 4), "int16": ("I16", 2), "int8": ("I8", 1),
    "uint64": ("U64", 8), "uint32": ("U32", 4), "uint16": ("U16", 2),
}  # fmt: skip
_BYTES = ("U8", 1)


class File(NamedTuple):
    name: str
    bytes: int
    crc32: int


class _Tensor(NamedTuple):
    name: str
    dtype: str
    itemsize: int
    data: Array


class TensorWriter:
    def __init__(self, checkpoint: Location) -> None:
        self.written_bytes = 0
        self._checkpoint = checkpoint
        self._files: list[Future[File]] = []
        self._tensors: list[_Tensor] = []
        self._held_bytes = 0
        self._thread = ThreadPoolExecutor(1, "kvstore-checkpoint")

    def add(self, name: str, dtype: str, data: Array) -> tuple[int, str]:
        """Queue a tensor, and return its file number and name. `data` must not change until `finish`."""
        number = len(self._files)
        self._tensors.append(_Tensor(name, *_DTYPES.get(dtype, _BYTES), data))
        self._held_bytes += data.size
        self.written_bytes += data.size
        if self._held_bytes >= FILE_BYTES or len(self._tensors) == _TENSORS_MAX:
            self._flush()
        return number, name

    def finish(self) -> list[File]:
        """Wait until every file is written, and return the files."""
        if self._tensors:
            self._flush()
        return [file.result() for file in self._files]

    def close(self) -> None:
        self._thread.shutdown()

    def _flush(self) -> None:
        if self._files:
            self._files[-1].result()
        write = functools.partial(
            _write, self._checkpoint, f"{len(self._files):05}.safetensors", self._tensors
        )
        self._files.append(background.start(self._thread, write))
        self._tensors, self._held_bytes = [], 0


class TensorReader:
    """Keeps one file in memory and prefetches the next, so reading in the order of writing is fastest."""

    def __init__(self, directory: Location, files: list[File]) -> None:
        self.files = files
        self._directory = directory
        self._loaded: dict[int, Future[dict[str, Array]]] = {}
        self._thread = ThreadPoolExecutor(1, "kvstore-checkpoint")

    def tensors(self, number: int) -> dict[str, Array]:
        """Verify a file's checksum, and return the bytes of each tensor in it."""
        self._loaded = {
            one: self._loaded.get(one)
            or background.start(self._thread, functools.partial(_read, self._directory, self.files[one]))
            for one in range(number, min(number + 2, len(self.files)))
        }
        return self._loaded[number].result()

    def close(self) -> None:
        self._thread.shutdown()
        self._loaded = {}


def _write(checkpoint: Location, file_name: str, tensors: list[_Tensor]) -> File:
    # The format allows no padding. Putting the widest dtypes first keeps every tensor aligned.
    tensors = sorted(tensors, key=lambda tensor: -tensor.itemsize)
    header, offset = {}, 0
    for name, dtype, itemsize, data in tensors:
        offsets = [offset, offset := offset + data.size]
        header[name] = {"dtype": dtype, "shape": [data.size // itemsize], "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    chunks: list[bytes | memoryview] = [_LENGTH.pack(len(text)) + text, *(one.data.data for one in tensors)]
    crc32 = 0
    for chunk in chunks:
        crc32 = zlib.crc32(chunk, crc32)
    (checkpoint / file_name).write(chunks)
    return File(file_name, sum(map(len, chunks)), crc32)


def _read(directory: Location, file: File) -> dict[str, Array]:
    path = directory / file.name
    data = path.read(file.bytes)
    if zlib.crc32(data) != file.crc32:
        raise CheckpointError(f"{path} is damaged: its checksum is not the one in the manifest")
    try:
        start = _LENGTH.size + _LENGTH.unpack_from(data)[0]
        body = np.frombuffer(data, np.uint8)[start:]
        header = json.loads(data[_LENGTH.size : start])
        return {name: body[slice(*entry["data_offsets"])] for name, entry in header.items()}
    except (struct.error, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        raise CheckpointError(f"{path} is damaged: its header is malformed") from None
