"""Finds the tensors in whatever a forward pass returns."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

_OUTPUT_DEPTH_MAX = 8


def tensors_in(output: Any, depth: int = 0) -> Iterator[Tensor]:
    """Searches containers, dataclasses, and objects such as distributions."""
    if isinstance(output, Tensor):
        yield output
    elif depth < _OUTPUT_DEPTH_MAX and not isinstance(output, (nn.Module, type)):
        if isinstance(output, Mapping):
            parts = list(output.values())
        elif isinstance(output, (list, tuple)):
            parts = list(output)
        elif dataclasses.is_dataclass(output):
            parts = [getattr(output, field.name, None) for field in dataclasses.fields(output)]
        else:
            # Limit the depth in unknown objects, which may refer to anything.
            parts, depth = list(getattr(output, "__dict__", {}).values()), max(depth, _OUTPUT_DEPTH_MAX - 2)
        for part in parts:
            yield from tensors_in(part, depth + 1)
