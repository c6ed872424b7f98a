"""Keeps compressed gradients right when the script loads weights or scales its loss."""

from collections.abc import Mapping

from torch import Tensor, nn
from torch.optim import Optimizer

from kvserver.errors import Mismatch
from kvstore.store import KVStore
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
        self._session = scopes[0]._session
        call_around_loads(parameters, model, self._drop_residuals)
        step_checks.watch(self)

    def averages(self, parameter_ids: set[int]) -> bool:
        return False

    def before_step(self, optimizer: Optimizer) -> None:
        if (
            self._session.usable
            and (self._scopes[0].gradient_compression or {}).get("type") == "2bit"
            and calling_scaler() is not None
            and not self._parameter_ids.isdisjoint(step_checks.parameter_ids(optimizer))
        ):
            raise Mismatch(
                'the compression "2bit" has a fixed threshold, which does not follow a GradScaler\'s scale, '
                'so the gradients have arrived far too small. Use {"type": "qbit", "bits": 2}, which sends '
                "as few bytes and finds its own scale."
            )

    def _drop_residuals(self, _: list[str]) -> None:
        """They are what is left of the gradients of other weights. A checkpoint brings its own."""
        if self._session.usable and not self._session.scopes.is_loading:
            for scope in self._scopes:
                scope._residuals().drop()
