"""One parameter's entry in the gradient exchange."""

from torch import Tensor

from kvstore.training.exchange.parameters.layout import ParameterLayout
from kvstore.training.exchange.parameters.read_guard import Completer, ReadGuard
from kvstore.training.exchange.parameters.transfer import GradientTransfer
from kvstore.training.shards.tensors import is_sharded, local


class Slot:
    def __init__(
        self,
        exchange: Completer,
        name: str,
        parameter: Tensor,
        position: int,
        sparse: bool,
        record: object = None,
    ) -> None:
        """`record` is FSDP's, if that manages the parameter."""
        self.name = name
        self.parameter = parameter
        self.record = record
        self.is_sharded = is_sharded(parameter)
        self.layout = ParameterLayout(name, parameter, position, sparse)
        self.transfer = GradientTransfer(priority=-1 - position, sparse=sparse)
        self.guard = ReadGuard(name, parameter, self.transfer, exchange, record)
        self.in_one_piece: bool | None = None
        """Whether a backward pass gives the parameter its gradient all at once. None: it never had one."""

    @property
    def values(self) -> Tensor:
        """This worker's own values of the parameter. Use it while `lazy.unguarded`."""
        values: Tensor = local(self.parameter).data
        return values
