"""Carries state of any size, such as an optimizer's, from one worker to others."""

from __future__ import annotations

import hashlib
import json
from typing import TYPE_CHECKING, Any

import numpy as np

from kvstore.checkpoint.trees import Tree, decode, raw_bytes

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from kvstore import KVStore

# A key stays on the servers for good, so bytes travel in pieces whose sizes are powers of two, one key each.
_PIECE_BYTES_MIN = 4096
_PIECE_BYTES_MAX = 4 * 1024 * 1024


class Courier:
    """All workers call its methods together. A digest exposes a sender that was lost on the way."""

    def __init__(self, kv: KVStore) -> None:
        self._kv = kv
        self._known_keys: set[int] = set()

    def broadcast(self, value: Any) -> Any:
        """The value of the lowest rank that lives to deliver it."""
        data = _packed(value)
        while True:  # Each further turn takes the loss of a worker.
            labels = self._labels(data)
            source = min(labels)
            if len(set(labels.values())) == 1:  # All have it already, as they have a pretrained model.
                return value
            if (received := self._carry(data, source, labels[source], listen=True)) is not None:
                return value if source == self._kv.rank else _unpacked(received)

    def collect(self, value: Any) -> list[Any]:
        """In a fixed job: all values by rank, on the main worker. Another's list has only its own."""
        data, values = _packed(value), [None] * self._kv.num_workers
        values[self._kv.rank] = value
        for source, label in self._labels(data).items():
            received = self._carry(data, source, label, listen=self._kv.is_main) if source else None
            if received is not None:
                values[source] = _unpacked(received)
        return values

    def _labels(self, data: NDArray[np.uint8]) -> dict[int, tuple[int, bytes]]:
        labels = self._kv.all_gather_object((data.size, _digest(data)))
        return {rank: label for rank, label in enumerate(labels) if label is not None}

    def _carry(
        self, own: NDArray[np.uint8], source: int, label: tuple[int, bytes], *, listen: bool
    ) -> NDArray[np.uint8] | None:
        size, digest = label
        sends = source == self._kv.rank
        data = own.copy() if sends else np.empty(size, np.uint8)
        start, handles = 0, []
        while start < size:
            key = min(1 << (size - start).bit_length() - 1, _PIECE_BYTES_MAX)
            # A sum of integers with one contributor is an exact copy.
            piece = data[start : start + key].view(np.int64)
            if listen or key not in self._known_keys:  # Only `pushpull` can introduce a key.
                handles.append(self._kv.pushpull(key, piece if sends else None, piece, async_op=True))
            else:
                handles.append(self._kv.push(key, piece if sends else None, async_op=True))
            self._known_keys.add(key)
            start += key
        for handle in handles:
            handle.wait()
        return data if listen and _digest(data) == digest else None


def _digest(data: NDArray[np.uint8]) -> bytes:
    return hashlib.sha256(data.data).digest()


def _packed(value: Any) -> NDArray[np.uint8]:
    tree = Tree(value, "the learner's state")
    arrays = [raw_bytes(array) for array in tree.arrays]
    header = json.dumps([tree.json, [array.size for array in arrays]]).encode()
    parts = [np.frombuffer(len(header).to_bytes(8, "little") + header, np.uint8), *arrays]
    padding = np.zeros(-sum(part.size for part in parts) % _PIECE_BYTES_MIN, np.uint8)
    return np.concatenate([*parts, padding])


def _unpacked(data: NDArray[np.uint8]) -> Any:
    end = 8 + int.from_bytes(data[:8].tobytes(), "little")
    node, sizes = json.loads(data[8:end].tobytes())
    # Copies, which are aligned for any dtype.
    return decode(node, [part.copy() for part in np.split(data[end:], np.cumsum(sizes, dtype=int))[:-1]])
