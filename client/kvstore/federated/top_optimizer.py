"""The server optimizer that the top aggregator applies to the averaged change, and its checkpoint state."""

from collections.abc import Mapping
from typing import Any

from kvserver.errors import Mismatch
from kvstore.checks import checked_weight
from kvstore.federated.protocol import AVERAGING
from kvstore.store import read_optimizer
from kvstore.training.averaging.models import SharedModel, block_momentum_settings

_BLOCK_MOMENTUM = {"momentum": None, "lr": 1.0, "nesterov": True}


class ServerOptimizer:
    """The optimizer's settings and state. Load any checkpoint before `start`."""

    def __init__(self, choice: Any) -> None:
        """`choice` is None, a name, `{"type": name, **settings}` or a torch optimizer."""
        self._choice = choice
        self._name, _ = self.read()
        self._shared: SharedModel | None = None
        self._loaded: Mapping[str, Any] = {}

    def read(self) -> tuple[str, dict[str, Any]]:
        """The current name and settings: a scheduler may have changed them."""
        if self._choice is None:
            return AVERAGING
        settings = dict(self._choice) if isinstance(self._choice, Mapping) else {"type": self._choice}
        if (kind := settings.pop("type", None)) is None:
            raise Mismatch('the optimizer needs a "type", as in {"type": "adam", "lr": 0.01}')
        if kind == "block_momentum":
            kind, settings = "sgd", _block_momentum(settings)
        return read_optimizer(kind, settings)

    def start(self, shared: SharedModel) -> None:
        """Put the optimizer and any loaded state on the server. Call it before any member has entered."""
        self._shared = shared
        name, settings = self.read()
        shared.kv.set_optimizer(name, **settings)
        for key, state in self._loaded.get("states", {}).items():
            if state:
                shared.kv.set_optimizer_state(key, state)
        self._loaded = {}

    def state_dict(self) -> Mapping[str, Any]:
        if self._shared is None:
            return self._loaded
        states = {key: self._shared.kv.get_optimizer_state(key) for key in self._shared.parameters}
        return {"type": self._name, "states": states}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("type", self._name) != self._name:
            raise Mismatch(f"it was saved with the optimizer {state['type']}, and this run has {self._name}")
        self._loaded = state


def _block_momentum(given: Mapping[str, Any]) -> dict[str, float]:
    """v ← βv + ηG for the mean change G. With β = 1 − 1/n, that is CNTK's rule on the sum of n changes."""
    if unknown := given.keys() - _BLOCK_MOMENTUM.keys():
        raise Mismatch(f"block_momentum has no setting {min(unknown)!r}, only {', '.join(_BLOCK_MOMENTUM)}")
    settings = {**_BLOCK_MOMENTUM, **given}
    momentum = settings["momentum"]
    if not isinstance(momentum, int | float) or not 0 <= momentum < 1:
        raise Mismatch(f'block_momentum needs a "momentum" of at least 0 and below 1, not {momentum!r:.80}')
    rate = checked_weight(settings["lr"], "lr") / (1 - momentum)
    return block_momentum_settings(momentum, rate, nesterov=bool(settings["nesterov"]))
