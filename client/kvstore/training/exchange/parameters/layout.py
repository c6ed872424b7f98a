"""How one parameter's gradient is named in the store, and laid out on the wire. It never changes."""

import torch
from torch import Tensor

from kvstore.training.shards.tensors import local


class ParameterLayout:
    def __init__(self, name: str, parameter: Tensor, position: int, sparse: bool) -> None:
        self._parameter, parameter = parameter, local(parameter)
        self.position = position
        self.size_bytes = parameter.nbytes
        self.values = parameter.numel()
        self.key = f"parameter {name}"
        # A key cannot switch between sparse and dense, so only gradients known to be sparse are sent as rows.
        self.by_rows = sparse and parameter.is_contiguous() and parameter.numel() > 0
        self.rows_key = f"rows of {name}"
        self.round_key = self.rows_key if self.by_rows else self.key
        # Seen in this order of dimensions, a channels-last gradient is contiguous and needs no copy.
        self._dimension_order = None if parameter.is_contiguous() else parameter.dim_order()

    def on_wire(self, tensor: Tensor) -> Tensor:
        return tensor if self._dimension_order is None else tensor.permute(self._dimension_order)

    def off_wire(self, tensor: Tensor) -> Tensor:
        order = self._dimension_order
        return tensor if order is None else tensor.movedim(tuple(range(len(order))), order)

    def shaped(self, flat: Tensor) -> Tensor:
        """View values that lie as on the wire in the parameter's shape."""
        return self.off_wire(flat.view(self.on_wire(local(self._parameter).data).shape))

    def no_rows(self) -> Tensor:
        return self._parameter.new_empty(self._parameter.shape, layout=torch.sparse_coo)
