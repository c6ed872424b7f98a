"""Finds where an output layer adds to the gradient of the embedding that it is tied to.

That part is dense, and ready at the start of the backward pass. Autograd would keep it until the end, when
the lookup adds its few rows.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from torch import Tensor
from torch.autograd.graph import Node

T = TypeVar("T")

# An output layer is close to the outputs. The limit keeps the search cheap for an embedding that has none.
_NODES_MAX = 256


def last_uses(outputs: Iterable[Tensor], accumulators: Mapping[Node, T]) -> Iterator[tuple[T, Node, int]]:
    """For each accumulator: the node nearest to the outputs that feeds it, and by which of its results."""
    wanted = dict(accumulators)
    queue = deque(node for output in outputs if (node := output.grad_fn) is not None)
    seen = set(queue)
    while wanted and queue and len(seen) < _NODES_MAX:
        node = queue.popleft()
        for place, (successor, _) in enumerate(node.next_functions):
            if successor in wanted and not node.name().startswith("Embedding"):
                yield wanted.pop(successor), node, place
            elif successor is not None and successor not in seen:
                seen.add(successor)
                queue.append(successor)
