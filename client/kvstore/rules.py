"""A scope's optimizer and its settings: what this worker sends along with its next push of each key."""

import sys
from collections.abc import Mapping
from typing import Any

from kvserver.errors import Mismatch
from kvserver.wire.control import Name
from kvserver.wire.rules import OPTIMIZERS, UPDATER, Rule, checked_settings, unpack_rule

_NEEDS_WHOLE_TENSORS = {"lbfgs", "adafactor", "muon"}


class Rules:
    def __init__(self, servers_have_updater: bool) -> None:
        self._base = Rule(UPDATER if servers_have_updater else "")
        self.default = self._base.pack()
        self.overrides: dict[Name, bytes] = {}
        """For keys with settings of their own, as those of a parameter group have."""

    @property
    def optimizer(self) -> str:
        return unpack_rule(self.default).optimizer

    @property
    def optimizes(self) -> bool:
        return bool(self.optimizer)

    def set_optimizer(self, optimizer: Any, settings: Mapping[str, Any]) -> None:
        if optimizer is None and settings:
            raise Mismatch(f"there is no optimizer for the setting {min(settings)!r}")
        if optimizer is None:
            self._reset(self._base)
            return
        if not isinstance(optimizer, str):
            optimizer, own = _read(optimizer)
            settings = {**own, **settings}
        name = optimizer.strip().lower()
        _check_sliceable(name)
        self._reset(Rule(name, checked_settings(name, settings)))

    def use_updater(self) -> None:
        self._reset(Rule(UPDATER))

    def change(self, names: list[Name] | None, settings: Mapping[str, Any]) -> None:
        if self.optimizer in ("", UPDATER):
            raise Mismatch(
                "this scope has no optimizer whose settings could change. Call set_optimizer first."
            )
        old = {
            name: self.overrides.get(name, self.default)
            for name in (self.overrides if names is None else names)
        }
        new = {}
        for packed in {self.default, *old.values()} if names is None else set(old.values()):
            rule = unpack_rule(packed)
            new[packed] = rule._replace(
                settings=checked_settings(rule.optimizer, {**rule.settings, **settings})
            ).pack()
        self.overrides.update({name: new[packed] for name, packed in old.items()})
        if names is None:
            self.default = new[self.default]

    def _reset(self, rule: Rule) -> None:
        self.default = rule.pack()
        self.overrides.clear()


def _check_sliceable(name: str) -> None:
    if name in _NEEDS_WHOLE_TENSORS:
        raise Mismatch(
            f"{name} cannot run on the servers: it needs whole tensors, and each server holds slices. "
            "Run it on the workers."
        )


def _read(optimizer: Any) -> tuple[str, dict[str, Any]]:
    """The name and the settings of a torch optimizer. Those that only choose a kernel are left out."""
    torch, kind = sys.modules.get("torch"), type(optimizer)
    if torch is None or not isinstance(optimizer, torch.optim.Optimizer):
        raise Mismatch(f"an optimizer is a name or a torch.optim instance, not a {kind.__name__}")
    name = kind.__name__.lower()
    _check_sliceable(name)
    if name not in OPTIMIZERS or getattr(torch.optim, kind.__name__, None) is not kind:
        raise Mismatch(
            f"{kind.__name__} cannot run on the servers: only names and numbers are sent, never code, "
            f"and they have {', '.join(OPTIMIZERS)}. Run it on the workers, or use `serve --updater`."
        )
    first, *others = (
        checked_settings(name, {setting: group[setting] for setting in OPTIMIZERS[name] if setting in group})
        for group in optimizer.param_groups
    )
    if any(other != first for other in others):
        raise Mismatch(
            "the optimizer's parameter groups differ, and the store cannot tell which keys belong to which. "
            "Set one group's optimizer, and then the others' settings with set_hyperparameters(keys, ...)."
        )
    return name, first
