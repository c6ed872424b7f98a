"""The local copy of the model, and the layout from which a middle aggregator builds its copy."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kvserver.errors import Mismatch
from kvstore.checks import checked_dtype
from kvstore.federated.protocol import MODEL_SCOPE
from kvstore.store import KVStore
from kvstore.training.averaging.buffers import widened
from kvstore.training.averaging.models import ModuleBuffers, SharedModel


class TensorSpec(NamedTuple):
    kind: str
    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"a {self.dtype} {self.kind} of shape {self.shape}"


class ModelLayout(dict[str, TensorSpec]):
    """The model's tensors by name. It is registered state, so each new member receives it once."""

    def state_dict(self) -> dict[str, Any]:
        return {name: tuple(entry) for name, entry in self.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.clear()
        self.update({name: TensorSpec(*entry) for name, entry in state.items()})

    def check(self, tops: "ModelLayout") -> None:
        for name in (*tops, *self):
            if self.get(name) != tops.get(name):
                raise Mismatch(
                    f"{name!r} is {tops.get(name, 'absent')} in the top aggregator's model, but "
                    f"{self.get(name, 'absent')} here. Build the same model everywhere."
                )


class LocalModel(NamedTuple):
    layout: ModelLayout
    parameters: Mapping[str, Tensor]
    buffers: Mapping[str, Tensor]

    @classmethod
    def of(cls, model: nn.Module) -> "LocalModel":
        """The model's own tensors."""
        if not isinstance(model, nn.Module):
            raise Mismatch(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
        parameters, buffers = dict(model.named_parameters()), ModuleBuffers(model)
        if not parameters:
            raise Mismatch("the model has no parameters")
        layout = ModelLayout()
        for kind, tensors in (("parameter", parameters), ("buffer", buffers)):
            for name, tensor in tensors.items():
                if nn.parameter.is_lazy(tensor):
                    raise Mismatch(f"{name!r} has no shape yet. Run the lazy model once before this.")
                if kind == "parameter":
                    checked_dtype(tensor.dtype)
                layout[name] = TensorSpec(kind, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
        return cls(layout, parameters, buffers)

    @classmethod
    def blank(cls, layout: ModelLayout) -> "LocalModel":
        """A local model of zeros. Its buffers stay `widened`, so that no middle tier rounds their mean."""
        parameters: dict[str, Tensor] = {}
        buffers = {}
        for name, entry in layout.items():
            zeros = torch.zeros(entry.shape, dtype=getattr(torch, entry.dtype))
            if entry.kind == "parameter":
                # Frozen, so that a parameter that no trainer has changed is not sent upward.
                parameters[name] = nn.Parameter(zeros, requires_grad=False)
            else:
                buffers[name] = widened(zeros)
        return cls(ModelLayout(layout), parameters, buffers)

    def shared_in(self, kv: KVStore) -> SharedModel:
        return SharedModel(kv.scope(MODEL_SCOPE), self.parameters, self.buffers)
