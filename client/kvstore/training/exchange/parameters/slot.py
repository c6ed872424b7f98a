"""One parameter's entry in the gradient exchange."""

from torch import Tensor

from kvstore.training.exchange.parameters.layout import ParameterLayout
from kvstore.training.exchange.parameters.read_guard import Completer, ReadGuard
from kvstore.training.exchange.parameters.transfer import GradientTransfer


class Slot:
    def __init__(
        self, exchange: Completer, name: str, parameter: Tensor, position: int, sparse: bool
    ) -> None:
        self.name = name
        self.parameter = parameter
        self.layout = ParameterLayout(name, parameter, position, sparse)
        self.transfer = GradientTransfer(priority=-1 - position, sparse=sparse)
        self.guard = ReadGuard(name, parameter, self.transfer, exchange)
        self.in_one_piece: bool | None = None
        """Whether a backward pass gives the parameter its gradient all at once. None: it never had one."""
