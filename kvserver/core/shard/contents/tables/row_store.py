"""The rows of a hashed table on one shard, in arrays that grow. A row's place in them is its slot."""

import contextlib
import mmap
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from kvserver.core.shard.contents.tables.hash_index import HashIndex
from kvserver.core.shard.contents.view import View
from kvserver.errors import KVStoreError
from kvserver.limits import MIB
from kvserver.wire.dtypes import Array
from kvserver.wire.tables import ID

_SLOTS_MAX = 2**31 - 1
# Memory is asked for in portions of this size.
_PORTION_BYTES = 4 * MIB
# A pass over all slots takes this many at a time, so that it needs little memory.
_BATCH_SLOTS = 2**20


class OutOfRoom(KVStoreError):
    pass


@contextlib.contextmanager
def _mapping(size_bytes: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MemoryError(f"cannot map {size_bytes:,} bytes for a table's rows: {error.strerror}") from None


class _Column:
    """An array that can grow without being copied. Its unused end takes no memory."""

    def __init__(self, dtype: np.dtype[Any], shape: tuple[int, ...], length: int) -> None:
        self.row_bytes = dtype.itemsize * int(np.prod(shape))
        self._dtype, self._shape = dtype, shape
        with _mapping(size_bytes := length * self.row_bytes):
            self._memory = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)

    def view(self, length: int) -> Array:
        """No earlier view may be left if `length` is new."""
        if len(self._memory) != (size_bytes := length * self.row_bytes):
            with _mapping(size_bytes):
                self._memory.resize(size_bytes)
        # With huge pages, random rows miss the CPU's table of pages less often.
        if len(self._memory) > 8 * _PORTION_BYTES:
            self._memory.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(self._memory, np.uint8).view(self._dtype).reshape(length, *self._shape)


class RowStore:
    def __init__(self, spare_bytes: Callable[[], float]) -> None:
        self.arrays: dict[str, Array] = {}
        """By name. "trained" has the step that last trained each row, and 0 in a free slot. Keep no view."""
        self.count = 0
        self.end = 0
        """No slot from here on has been used."""
        self.views: list[View] = []
        self._spare_bytes = spare_bytes
        self._granted_bytes = 0
        self._columns: dict[str, _Column] = {}
        self._length = 1024
        self._free: Array = np.empty(0, np.int32)
        self._index = HashIndex()
        self.add_column("id", ID, ())
        self.add_column("trained", np.dtype(np.uint32), ())

    def columns(self) -> dict[str, Array]:
        return self.arrays

    def add_column(self, name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        """It starts as zeros."""
        column = _Column(dtype, shape, self._length)
        self._claim(self.end * column.row_bytes)
        self._columns[name], self.arrays[name] = column, column.view(self._length)

    def remove_column(self, name: str) -> None:
        self.will_change(np.arange(self.end))
        del self.arrays[name], self._columns[name]

    def find(self, ids: Array) -> Array:
        return self._index.find(ids, self.arrays["id"])

    def add(self, ids: Array) -> Array:
        """Return slots for new ids. The caller fills every other column. `OutOfRoom` changes nothing."""
        reused = min(ids.size, self._free.size)
        end = self.end + ids.size - reused
        if end > _SLOTS_MAX:
            raise OutOfRoom(f"a server process holds at most {_SLOTS_MAX:,} rows of a table")
        self._claim((end - self.end) * sum(column.row_bytes for column in self._columns.values()))
        if ids.size > self._index.room:
            self._claim(HashIndex.size_bytes(self.count + ids.size) - HashIndex.size_bytes(self.count) // 2)
            self._reindex(ids.size)
        if end > self._length:
            try:
                self._resize(2 * end)
            except MemoryError as error:
                self._resize(self._length)
                raise OutOfRoom(str(error)) from None
        slots = np.concatenate([self._free[:reused], np.arange(self.end, end)])
        self.will_change(slots)
        self._free, self.end, self.count = self._free[reused:], end, self.count + ids.size
        self.arrays["id"][slots] = ids
        self._index.add(ids, slots)
        return slots

    def remove(self, slots: Array) -> Array:
        """Return the ids that were in these slots."""
        self.will_change(slots)
        ids = self.arrays["id"].take(slots)
        self._index.remove(ids, self.arrays["id"])
        self.arrays["trained"][slots] = 0
        self._free, self.count = np.concatenate([self._free, slots.astype(np.int32)]), self.count - slots.size
        return ids

    def will_change(self, slots: Array) -> None:
        for view in self.views:
            view.save(slots)

    def _resize(self, length: int) -> None:
        self.arrays.clear()
        for name, column in self._columns.items():
            self.arrays[name] = column.view(length)
        self._length = length

    def _reindex(self, more: int) -> None:
        """Work out the index and the free slots from the columns, with room for `more` ids."""
        trained = self.arrays["trained"][: self.end]
        self.count = int(np.count_nonzero(trained))
        self._free = np.flatnonzero(trained == 0).astype(np.int32)
        np.empty(HashIndex.size_bytes(self.count + more), np.uint8)  # If that fails, the old index must stay.
        del self._index  # Before the new one takes its memory.
        self._index = HashIndex(self.count + more)
        for lo in range(0, self.end, _BATCH_SLOTS):
            slots = lo + np.flatnonzero(trained[lo : lo + _BATCH_SLOTS])
            self._index.add(self.arrays["id"].take(slots), slots)

    def _claim(self, size_bytes: int) -> None:
        if size_bytes > self._granted_bytes:
            if (spare_bytes := self._spare_bytes()) < size_bytes:
                raise OutOfRoom(f"a server has no memory for more than its {self.count:,} rows")
            self._granted_bytes = int(min(size_bytes + _PORTION_BYTES, spare_bytes))
        self._granted_bytes -= size_bytes
