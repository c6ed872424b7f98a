"""Writes and reads flat arrays as safetensors files of bounded size, with the I/O on helper threads.

The safetensors library is not used: it copies what it writes, and cannot read bfloat16 into NumPy. The format
is only a length, a JSON header and the bytes.
"""

import functools
import json
import math
import struct
import zlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import IO, Any, NamedTuple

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
    "float8_e4m3fn": ("F8_E4M3", 1), "float8_e5m2": ("F8_E5M2", 1),
}  # fmt: skip
_BYTES = ("U8", 1)

Progress = Callable[[int, int], None]


class File(NamedTuple):
    name: str
    bytes: int
    crc32: int


class _Tensor(NamedTuple):
    name: str
    dtype: str
    data: Array


class TensorWriter:
    def __init__(self, checkpoint: Location) -> None:
        self.written_bytes = 0
        self._checkpoint = checkpoint
        self._files: list[Future[File]] = []
        self._tensors: list[_Tensor] = []
        self._held_bytes = 0
        self._threads = checkpoint.threads()

    def add(self, name: str, dtype: str, data: Array) -> tuple[int, str]:
        """Queue a tensor, and return its file number and name. `data` must not change until `finish`."""
        number = len(self._files)
        self._tensors.append(_Tensor(name, dtype, data))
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
        self._threads.shutdown()
        self._tensors = []

    def _flush(self) -> None:
        if len(self._files) >= self._checkpoint.TRANSFERS_MAX:
            self._files[-self._checkpoint.TRANSFERS_MAX].result()
        write = functools.partial(
            _write, self._checkpoint, f"{len(self._files):05}.safetensors", self._tensors
        )
        self._files.append(background.start(self._threads, write))
        self._tensors, self._held_bytes = [], 0


class TensorReader:
    """Keeps one file in memory and prefetches the next few, so reading in the order of writing is fastest."""

    def __init__(self, directory: Location, files: list[File]) -> None:
        self.files = files
        self._directory = directory
        self._loaded: dict[int, Future[dict[str, Array]]] = {}
        self._threads = directory.threads()

    def tensors(self, number: int) -> dict[str, Array]:
        """Verify a file's checksum, and return the bytes of each tensor in it."""
        wanted = range(number, min(number + 1 + self._directory.TRANSFERS_MAX, len(self.files)))
        for one in self._loaded.keys() - wanted:
            self._loaded.pop(one).cancel()
        for one in wanted:
            if one not in self._loaded:
                read = functools.partial(_read, self._directory, self.files[one])
                self._loaded[one] = background.start(self._threads, read)
        return self._loaded[number].result()

    def sizes(self, progress: Progress | None = None) -> dict[tuple[int, str], int]:
        """Verify all files, and return the size in bytes of each tensor, by file number and name."""
        sizes: dict[tuple[int, str], int] = {}
        for number in range(len(self.files)):
            sizes |= {(number, name): data.size for name, data in self.tensors(number).items()}
            if progress:
                progress(number + 1, len(self.files))
        return sizes

    def array(self, listed: dict[str, Any], progress: Progress | None = None) -> Array:
        """The bytes of an array that the manifest lists in parts."""
        array, start = np.empty(listed["bytes"], np.uint8), 0
        for file, name in listed["parts"]:
            data = self.tensors(file)[name]
            array[start : (start := start + data.size)] = data
            if progress:
                progress(file + 1, len(self.files))
        return array

    def close(self) -> None:
        self._threads.shutdown()
        self._loaded = {}


def item_bytes(dtype: str) -> int:
    """The format allows no padding, so a file's tensors are sorted by this, widest first, to stay aligned."""
    return _DTYPES.get(dtype, _BYTES)[1]


def file_header(
    tensors: Iterable[tuple[str, str, Sequence[int], int]], metadata: dict[str, str] | None = None
) -> bytes:
    """Each has a name, dtype, shape and size in bytes. A dtype stored as pairs or bytes adds an axis."""
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    offset = 0
    for name, dtype, shape, size_bytes in tensors:
        rest = size_bytes // item_bytes(dtype) // max(math.prod(shape), 1)
        header[name] = {
            "dtype": _DTYPES.get(dtype, _BYTES)[0],
            "shape": [*shape, rest] if rest > 1 else list(shape),
            "data_offsets": [offset, offset := offset + size_bytes],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return _LENGTH.pack(len(text)) + text


def read_metadata(file: IO[bytes]) -> Any:
    """The `metadata` of a file with a short header. Any other raises `ValueError` or `LookupError`."""
    length = int.from_bytes(file.read(_LENGTH.size), "little")
    return json.loads(file.read(min(length, MIB)))["__metadata__"]


def _write(checkpoint: Location, file_name: str, tensors: list[_Tensor]) -> File:
    tensors.sort(key=lambda tensor: -item_bytes(tensor.dtype))
    header = file_header(
        (name, dtype, [data.size // item_bytes(dtype)], data.size) for name, dtype, data in tensors
    )
    chunks: list[bytes | memoryview] = [header, *(one.data.data for one in tensors)]
    try:
        crc32 = functools.reduce(lambda crc32, chunk: zlib.crc32(chunk, crc32), chunks, 0)
        (checkpoint / file_name).write(chunks)
        return File(file_name, sum(map(len, chunks)), crc32)
    finally:
        # These are views of the model. An exception, even one that the store's library catches, can keep
        # this frame alive until the next garbage collection.
        tensors.clear()
        chunks.clear()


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
