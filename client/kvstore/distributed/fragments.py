"""Cuts a model into the fragments that DiLoCo synchronizes in turn."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from kvserver.errors import Mismatch
from kvstore.training.averaging.models import Merge

# A layer is an item of a `Sequential` or a `ModuleList`, or else the module that owns the tensor.
_NUMBERED = re.compile(r"(?:[^.]+\.)*?\d+(?=\.)")


class PendingMerge(NamedTuple):
    """A fragment that has been sent, and whose result is not yet in the model."""

    merge: Merge
    sent: dict[str, Tensor] | None
    """The tensors as they were sent. None if no step is taken meanwhile."""
    due: int
    """The worker's step at which it is merged."""


@dataclass(eq=False)
class Fragment:
    names: set[str]
    """The names of its parameters and buffers."""
    samples: int = 0
    """How many samples this worker has trained on since it last sent the fragment."""
    syncs_due: int = 0
    pending: PendingMerge | None = None

    def state_dict(self) -> dict[str, Any]:
        """Wait for a pending merge and save its result, which is still applied only when it is due."""
        if self.pending is None:
            return {"samples": self.samples, "flight": None}
        merge, sent, due = self.pending
        merge.wait()
        return {"samples": self.samples, "flight": (merge.names, dict(merge.buffers), sent, due)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.samples, self.syncs_due, self.pending = state["samples"], 0, None
        if state["flight"] is not None:
            names, buffers, sent, due = state["flight"]
            self.pending = PendingMerge(Merge(names, buffers), sent, due)


def cut_into_fragments(
    parameters: Mapping[str, Tensor], buffers: Iterable[str], count: int
) -> list[Fragment]:
    """Each layer in turn goes to the smallest fragment, so equal layers are interleaved."""
    if count > len(parameters):
        raise Mismatch(f"fragments is {count}, but the optimizer has only {len(parameters)} parameters")
    whole_layers = len(set(map(_layer, parameters))) >= count
    layers: dict[str, list[str]] = {}
    for name in parameters:
        layers.setdefault(_layer(name) if whole_layers else name, []).append(name)
    fragments, sizes = [Fragment(set()) for _ in range(count)], [0] * count
    places = {}
    for layer, names in layers.items():
        places[layer] = smallest = sizes.index(min(sizes))
        fragments[smallest].names.update(names)
        sizes[smallest] += 1 + sum(parameters[name].numel() for name in names)
    for name in buffers:
        fragments[places.get(_layer(name), 0)].names.add(name)
    return fragments


def _layer(name: str) -> str:
    numbered = _NUMBERED.match(name)
    return numbered[0] if numbered else name.rpartition(".")[0] or name
