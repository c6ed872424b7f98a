"""A scope's optimizer and compression settings, which this worker sends with its pushes."""

import functools
import sys
import weakref
from collections.abc import Mapping
from typing import Any

from kvserver.core.error_feedback import Residuals
from kvserver.core.worker.operations import Operation
from kvserver.errors import Mismatch
from kvserver.wire.compression import EXACT, Compression
from kvserver.wire.keys import MemoryNeeds, Name
from kvserver.wire.update_rules import OPTIMIZERS, UPDATER, Rule, checked_settings, unpack_rule
from kvstore.ops.pushpull.thread_names import CollectiveOrder

_NEEDS_WHOLE_TENSORS = {"lbfgs", "adafactor", "muon"}


class ScopeSettings:
    def __init__(self, servers_have_updater: bool) -> None:
        self._base = Rule(UPDATER if servers_have_updater else "")
        self.default = self._base.pack()
        self.overrides: dict[Name, bytes] = {}
        """The rules of keys that have their own settings, such as those of a parameter group."""
        self.residuals = Residuals()
        self.collectives = CollectiveOrder()
        self.reserved = MemoryNeeds()
        """What the servers are known to have room for."""
        self._inheritors: weakref.WeakSet[ScopeSettings] = weakref.WeakSet()
        """The settings of the scopes that inherit this one's compression."""

    @property
    def optimizer(self) -> str:
        return unpack_rule(self.default).optimizer

    @property
    def compression(self) -> Compression:
        return unpack_rule(self.default).compression

    def attach(self, operation: Operation) -> None:
        """Give a push its rule and, if it is to be compressed, its encoder."""
        spec = operation.key.spec
        rule = self.overrides.get(spec.name, self.default)
        operation.rule, compression = _applied(rule, spec.dtype, spec.sparse)
        if compression.coding:
            has_data = operation.source is not None
            key, unpacked = operation.key, unpack_rule(rule)
            if encoder := self.residuals.encoder(key, compression, has_data):
                operation.encoder = encoder._replace(carried=unpacked.residual_carried)
            operation.adds = unpacked.returns_changes and key.pulled == key.round and not key.queue

    def set_compression(self, compression: Compression) -> None:
        if compression != self.compression:
            self.replace(compression=compression)
            self.residuals.drop(keeping=compression)
        for inheritor in self._inheritors:
            inheritor.set_compression(compression)

    def replace(self, **fields: Any) -> None:
        """Set fields of the `Rule` of every key."""
        self.default = _replaced(self.default, **fields)
        self.overrides = {name: _replaced(rule, **fields) for name, rule in self.overrides.items()}

    def pass_compression_to(self, inheritor: "ScopeSettings") -> None:
        """Make `inheritor` follow this scope's compression setting, now and after every change."""
        if inheritor not in self._inheritors:
            self._inheritors.add(inheritor)
            inheritor.set_compression(self.compression)

    def set_optimizer(self, optimizer: Any, settings: Mapping[str, Any]) -> None:
        if optimizer is None and settings:
            raise Mismatch(f"there is no optimizer for the setting {min(settings)!r}")
        self._reset(self._base if optimizer is None else Rule(*read_optimizer(optimizer, settings)))

    def use_updater(self) -> None:
        self._reset(Rule(UPDATER))

    def change(self, names: list[Name] | None, settings: Mapping[str, Any]) -> None:
        if self.optimizer in ("", UPDATER):
            raise Mismatch(
                "this scope has no optimizer whose settings could change. Call set_optimizer first."
            )

        @functools.cache
        def changed(packed: bytes) -> bytes:
            rule = unpack_rule(packed)
            return _replaced(packed, settings=checked_settings(rule.optimizer, {**rule.settings, **settings}))

        default = changed(self.default) if names is None else self.default
        chosen = self.overrides if names is None else names
        self.overrides.update({name: changed(self.overrides.get(name, self.default)) for name in chosen})
        self.default = default

    def _reset(self, rule: Rule) -> None:
        self.default = _replaced(self.default, optimizer=rule.optimizer, settings=rule.settings)
        self.overrides.clear()


def read_optimizer(optimizer: Any, settings: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The name and all settings of a server optimizer, from the arguments of `set_optimizer`."""
    if not isinstance(optimizer, str):
        optimizer, own = _read(optimizer)
        settings = {**own, **settings}
    name = optimizer.strip().lower()
    _check_sliceable(name)
    return name, checked_settings(name, settings)


def _replaced(rule: bytes, **fields: Any) -> bytes:
    return unpack_rule(rule)._replace(**fields).pack()


@functools.lru_cache(maxsize=256)
def _applied(rule: bytes, dtype: str, sparse: bool) -> tuple[bytes, Compression]:
    """The rule and compression for one kind of key. Sparse keys, and dtypes it cannot shrink, stay exact."""
    compression = unpack_rule(rule).compression
    if compression == EXACT or (compression.shrinks(dtype) and not sparse):
        return rule, compression
    return _replaced(rule, compression=EXACT), EXACT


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
            f"{kind.__name__} cannot run on the servers: only names and numbers are sent, never code. "
            f"They support {', '.join(OPTIMIZERS)}. Run it on the workers, or use `serve --updater`."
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
