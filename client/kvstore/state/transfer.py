"""Sends bytes and state of any size from one worker to the others.

Checkpoints, newcomers and learners use it. It runs within `run_on_all_workers`, which starts again if
the sender is lost.
"""

import hashlib
import json
from typing import Any

import numpy as np

from kvserver.limits import KIB, MIB
from kvserver.wire.control import Scope
from kvserver.wire.dtypes import Array
from kvstore.ops.scopes import Scopes
from kvstore.state.serialization import SerializedState, decode, raw_bytes
from kvstore.state.worker_group import WorkerGroup, run_on_all_workers

# All bytes pass through a few keys, whose sizes are powers of two.
_PIPE_BYTES_MIN = 64 * KIB
_PIPE_BYTES_MAX = 8 * MIB
# Each filling of a pipe costs a round trip, and the last may be nearly empty.
_FILLINGS_WANTED = 8


class StateTransfer:
    """All workers call its methods together. The sender is the leader or, in a fixed job, any `source`."""

    def __init__(self, group: WorkerGroup, source: int | None = None) -> None:
        self._group = group
        self._source = group.leader if source is None else source
        self._sends = group.engine.worker.rank == self._source

    def share_json(self, value: Any) -> Any:
        """The sender's `value`."""
        data = np.frombuffer(json.dumps(value).encode(), np.uint8)
        size = self._group.gather(data.size)[self._source]
        self.share([data := data if self._sends else np.empty(size, np.uint8)])
        return json.loads(data.tobytes())

    def stand_by(self, size_bytes: int) -> None:
        """Take part in a `share` of so many bytes, and get none of them."""
        self._stream([], size_bytes)

    def share(self, buffers: list[Array]) -> None:
        """Fill flat arrays of uint8 with the sender's, which have the same lengths."""
        self._stream(buffers, sum(buffer.size for buffer in buffers))

    def carry(self, trees: list[SerializedState], *, receives: bool) -> list[Any]:
        """Return the values of the sender's `trees` to those who receive, and an empty list to the others."""
        own = [(tree.json, [array.nbytes for array in tree.arrays]) for tree in trees if self._sends]
        listing = self.share_json(own)
        if self._sends:
            self.share([raw_bytes(array) for tree in trees for array in tree.arrays])
        elif receives:
            arrays = [[np.empty(size, np.uint8) for size in sizes] for _, sizes in listing]
            self.share([array for group in arrays for array in group])
            return [decode(node, group) for (node, _), group in zip(listing, arrays, strict=True)]
        else:
            self.stand_by(sum(sum(sizes) for _, sizes in listing))
        return []

    def _stream(self, buffers: list[Array], size_bytes: int) -> None:
        """A worker without `buffers` takes part in the rounds, and gets none of the bytes."""
        if len(self._group.engine.worker.roster.members) == 1:
            return
        wanted_bytes = 1 << (size_bytes // _FILLINGS_WANTED).bit_length()
        pipe = np.zeros(min(max(wanted_bytes, _PIPE_BYTES_MIN), _PIPE_BYTES_MAX), np.uint8)
        remaining = buffers[::-1]
        for _ in range(0, size_bytes, pipe.size):
            pairs = _take(remaining, pipe)
            for own, in_pipe in pairs if self._sends else ():
                in_pipe[:] = own
            self._group.collectives.broadcast_bytes(
                pipe, self._source, receives=bool(pairs) and not self._sends
            )
            for own, in_pipe in () if self._sends else pairs:
                own[:] = in_pipe
        self._group.confirm()


def broadcast(scopes: Scopes, scope: Scope, value: Any) -> Any:
    """The value of the lowest rank that lives to deliver it."""
    tree = SerializedState(value, "the state")
    digest = hashlib.sha256(json.dumps(tree.json).encode())
    for array in tree.arrays:
        digest.update(raw_bytes(array).data)

    def attempt(group: WorkerGroup) -> list[Any]:
        if len(set(group.gather(digest.digest()).values())) == 1:
            return []  # All have it already, as they have a pretrained model.
        return StateTransfer(group).carry([tree], receives=True)

    received = run_on_all_workers(scopes, scope, "a broadcast of state", attempt)
    return received[0] if received else value


def collect(scopes: Scopes, scope: Scope, value: Any) -> list[Any]:
    """In a fixed job: all values by rank, on the main worker. Another's list has only its own."""
    group, tree = WorkerGroup(scopes, scope, "a collection of state"), SerializedState(value, "the state")
    values = [
        value if rank == group.engine.worker.rank else None
        for rank in range(len(group.engine.worker.roster.members))
    ]
    for source in range(1, len(values)):
        if received := StateTransfer(group, source).carry([tree], receives=group.is_main):
            values[source] = received[0]
    return values


def _take(remaining: list[Array], pipe: Array) -> list[tuple[Array, Array]]:
    """Take as many bytes off the stack as fit into `pipe`, and pair each part with its place there."""
    pairs = []
    while remaining and pipe.size:
        buffer = remaining.pop()
        count = min(buffer.size, pipe.size)
        pairs.append((buffer[:count], pipe[:count]))
        pipe = pipe[count:]
        if count < buffer.size:
            remaining.append(buffer[count:])
    return pairs
