"""Keeps compressed gradients right when the script loads weights or scales its loss."""

from collections.abc import Mapping

from torch import Tensor, nn
from torch.optim import Optimizer

from kvserver.features import Feature, require_compatible
from kvstore.store import KVStore, lowlevel
from kvstore.torch_internals import calling_scaler
from kvstore.training import step_checks
from kvstore.training.load_hooks import call_around_loads


class CodecGuard:
    """Make one when gradients of `parameters` are first compressed, and keep it for as long as they are."""

    def __init__(
        self, scopes: list[KVStore], parameters: Mapping[str, Tensor], model: nn.Module | None
    ) -> None:
        """The gradients travel in `scopes`, which all have the same compression."""
        self._scopes = scopes
        self._parameter_ids = set(map(id, parameters.values()))
        self._job = lowlevel.job(scopes[0])
        call_around_loads(parameters, model, self._drop_residuals)
        step_checks.watch(self)

    def averages(self, parameter_ids: set[int]) -> bool:
        return False

    def before_step(self, optimizer: Optimizer) -> None:
        if (
            self._job.is_open
            and (self._scopes[0].gradient_compression or {}).get("type") == "2bit"
            and calling_scaler() is not None
            and not self._parameter_ids.isdisjoint(step_checks.parameter_ids(optimizer))
        ):
            require_compatible(Feature.GRAD_SCALER, Feature.TWO_BIT)

    def _drop_residuals(self, _: list[str]) -> None:
        """After a load, the residuals belong to the old weights. A checkpoint restores its own."""
        if self._job.is_open and not self._job.is_loading_checkpoint:
            for scope in self._scopes:
                lowlevel.residuals(scope).drop()
