"""Sends bytes and state of any size from one worker to the others.

It serves checkpoints, late joiners and learners. It runs within `run_on_all_workers`, which retries if the
sender is lost.
"""

import hashlib
import json
from typing import Any

import numpy as np

from kvserver.limits import KIB, MIB
from kvserver.wire.dtypes import Array
from kvserver.wire.keys import Scope
from kvstore.ops.scopes import Scopes
from kvstore.state.serialization import SerializedState, decode, raw_bytes
from kvstore.state.worker_group import WorkerGroup, run_on_all_workers

# Bytes are sent in chunks whose sizes are powers of two, so that only a few keys are needed.
_CHUNK_BYTES_MIN = 64 * KIB
_CHUNK_BYTES_MAX = 8 * MIB
# A trade-off: each chunk costs a round trip, and the last one is sent whole even if nearly empty.
_CHUNKS_WANTED = 8


class StateTransfer:
    """All workers call its methods together. The leader sends or, if the job is not elastic, any `source`."""

    def __init__(self, group: WorkerGroup, source: int | None = None) -> None:
        self._group = group
        self._source = group.leader if source is None else source
        self._sends = group.rank == self._source

    def share_json(self, value: Any) -> Any:
        """Return the sender's `value` on every worker."""
        data = np.frombuffer(json.dumps(value).encode(), np.uint8)
        size = self._group.gather(data.size)[self._source]
        self.share([data := data if self._sends else np.empty(size, np.uint8)])
        return json.loads(data.tobytes())

    def skip(self, size_bytes: int) -> None:
        """Take part in a `share` of `size_bytes` without receiving the data."""
        self._stream([], size_bytes)

    def share(self, buffers: list[Array]) -> None:
        """Fill flat arrays of uint8 with the sender's, which have the same lengths."""
        self._stream(buffers, sum(buffer.size for buffer in buffers))

    def send_states(self, trees: list[SerializedState], *, receives: bool) -> list[Any]:
        """Send the sender's `trees`. Other workers get the decoded values with `receives`, or else `[]`."""
        own = [(tree.json, [array.nbytes for array in tree.arrays]) for tree in trees if self._sends]
        listing = self.share_json(own)
        if self._sends:
            self.share([raw_bytes(array) for tree in trees for array in tree.arrays])
        elif receives:
            arrays = [[np.empty(size, np.uint8) for size in sizes] for _, sizes in listing]
            self.share([array for group in arrays for array in group])
            return [decode(node, group) for (node, _), group in zip(listing, arrays, strict=True)]
        else:
            self.skip(sum(sum(sizes) for _, sizes in listing))
        return []

    def _stream(self, buffers: list[Array], size_bytes: int) -> None:
        """Broadcast the bytes in chunks. A worker without `buffers` joins the rounds but receives nothing."""
        if self._group.size == 1:
            return
        wanted_bytes = 1 << (size_bytes // _CHUNKS_WANTED).bit_length()
        chunk = np.zeros(min(max(wanted_bytes, _CHUNK_BYTES_MIN), _CHUNK_BYTES_MAX), np.uint8)
        remaining = buffers[::-1]
        for _ in range(0, size_bytes, chunk.size):
            pairs = _take(remaining, chunk)
            for own, in_chunk in pairs if self._sends else ():
                in_chunk[:] = own
            self._group.collectives.broadcast_bytes(
                chunk, self._source, receives=bool(pairs) and not self._sends
            )
            for own, in_chunk in () if self._sends else pairs:
                own[:] = in_chunk
        self._group.confirm()


def broadcast(scopes: Scopes, scope: Scope, value: Any) -> Any:
    """Return rank 0's value on every worker or, if rank 0 is lost, that of the lowest surviving rank."""
    tree = SerializedState(value, "the state")
    digest = hashlib.sha256(json.dumps(tree.json).encode())
    for array in tree.arrays:
        digest.update(raw_bytes(array).data)

    def attempt(group: WorkerGroup) -> list[Any]:
        if len(set(group.gather(digest.digest()).values())) == 1:
            return []  # Every worker already has it, as with a pretrained model.
        return StateTransfer(group).send_states([tree], receives=True)

    received = run_on_all_workers(scopes, scope, "a broadcast of state", attempt)
    return received[0] if received else value


def collect(scopes: Scopes, scope: Scope, value: Any) -> list[Any]:
    """Gather all values by rank on the main worker, in a non-elastic job. Others get only their own."""
    group, tree = WorkerGroup(scopes, scope, "a collection of state"), SerializedState(value, "the state")
    values = [value if rank == group.rank else None for rank in range(group.size)]
    for source in range(1, len(values)):
        if received := StateTransfer(group, source).send_states([tree], receives=group.is_main):
            values[source] = received[0]
    return values


def _take(remaining: list[Array], chunk: Array) -> list[tuple[Array, Array]]:
    """Take as many bytes off the stack as fit into `chunk`, and pair each part with its place there."""
    pairs = []
    while remaining and chunk.size:
        buffer = remaining.pop()
        count = min(buffer.size, chunk.size)
        pairs.append((buffer[:count], chunk[:count]))
        chunk = chunk[count:]
        if count < buffer.size:
            remaining.append(buffer[count:])
    return pairs
