"""Update rules, which say what a server does with a round's sum: the optimizer and the compression.

The rule is sent with each push, as names and numbers. So a change applies from the same round on every
server, and needs no message of its own.
"""

import functools
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import msgpack

from kvserver.errors import Mismatch, ProtocolError
from kvserver.wire.codecs import Coding
from kvserver.wire.compression import EXACT, Compression, checked_compression
from kvserver.wire.keys import MemoryNeeds

UPDATER = "updater"
"""Used in place of an optimizer's name to select the user's updater function."""

_ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "amsgrad": False}
_COMMON = {"weight_decay": 0.0, "maximize": False, "rescale_grad": 1.0, "clip_gradient": None}

# The settings of each optimizer, with torch's defaults.
OPTIMIZERS: dict[str, dict[str, Any]] = {
    "sgd": {**_COMMON, "lr": 1e-3, "momentum": 0.0, "dampening": 0.0, "nesterov": False},
    "adam": {**_COMMON, **_ADAM, "decoupled_weight_decay": False},
    "adamw": {**_COMMON, **_ADAM, "weight_decay": 1e-2},
    "adagrad": {**_COMMON, "lr": 1e-2, "lr_decay": 0.0, "initial_accumulator_value": 0.0, "eps": 1e-10},
    "rmsprop": {**_COMMON, "lr": 1e-2, "alpha": 0.99, "eps": 1e-8, "momentum": 0.0, "centered": False},
    "rowwise_adagrad": {**_COMMON, "lr": 1e-2, "initial_accumulator_value": 0.0, "eps": 1e-10},
    "ftrl": {**_COMMON, "lr": 0.1, "beta": 1.0, "l1": 0.0, "l2": 0.0},
}
# The state that each may keep, under torch's names where it has the optimizer.
_ADAM_STATE = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
STATE_NAMES = {
    "sgd": ("momentum_buffer",),
    "adam": _ADAM_STATE,
    "adamw": _ADAM_STATE,
    "adagrad": ("sum",),
    "rmsprop": ("square_avg", "grad_avg", "momentum_buffer"),
    "rowwise_adagrad": ("row_sum",),
    "ftrl": ("n", "z"),
}
PER_ROW = "row_sum"
"""The one state array that has a value for each row of a table."""
_STATE_NEEDS = {"momentum_buffer": "momentum", "max_exp_avg_sq": "amsgrad", "grad_avg": "centered"}


class Quorum(NamedTuple):
    """In an elastic job: a round closes `grace_s` after this many workers have pushed. 0 is a majority."""

    workers: int
    grace_s: float


class Rule(NamedTuple):
    optimizer: str = ""
    """Empty: the sum replaces the value."""
    settings: Mapping[str, Any] = {}
    compression: Compression = EXACT
    """Applies to the pushes and, unless there is an optimizer, to the result."""
    pulls_changes: bool = False
    """Each worker pulls into what it pulled the round before, so a reply need only say what has changed."""
    quorum: Quorum | None = None

    @property
    def returns_changes(self) -> bool:
        """Whether an optimizer's step comes back compressed. A threshold suits only the pushes."""
        lossy = self.compression.coding not in (Coding.RAW, Coding.THRESHOLD)
        return self.pulls_changes and lossy and bool(self.optimizer)

    @property
    def residual_carried(self) -> float:
        """The share of a sender's residual that its next push includes.

        A weight that was not sent has not moved, so the worker makes the same change again. In full, the two
        would overshoot. The figure is SparseLoCo's.
        """
        return 0.95 if self.optimizer and self.pulls_changes and self.compression.is_sparse else 1.0

    def pack(self) -> bytes:
        fields = self[:2] if self[2:] == _PLAIN else self
        packed: bytes = msgpack.packb(fields) if any(fields) else b""
        return packed

    def slots(self) -> dict[str, float]:
        """The optimizer's state arrays, under torch's names, and the initial value of each."""
        return {
            slot: self.settings.get("initial_accumulator_value", 0.0)
            for slot in STATE_NAMES.get(self.optimizer, ())
            if slot not in _STATE_NEEDS or self.settings[_STATE_NEEDS[slot]]
        }

    def needs(self) -> MemoryNeeds:
        return state_needs(self.optimizer, self.slots())._replace(compressed=self.compression != EXACT)

    def differences(self, other: "Rule") -> tuple[str, str]:
        """Describe the first setting in which two rules differ: this rule's value, and the other's."""
        if self.compression != other.compression:
            return f"compression {self.compression.as_dict()}", f"compression {other.compression.as_dict()}"
        mine, theirs = (
            {"optimizer": rule.optimizer or None, **rule.settings, "quorum": rule.quorum}
            for rule in (self, other)
        )
        name = next((name for name in mine if mine[name] != theirs.get(name)), "optimizer")
        return f"{name}={mine[name]!r}", f"{name}={theirs.get(name)!r}"


_PLAIN = Rule()[2:]


def state_needs(optimizer: str, arrays: Iterable[str]) -> MemoryNeeds:
    state = set(arrays).intersection(STATE_NAMES.get(optimizer, ()))
    return MemoryNeeds(bool(optimizer), len(state - {PER_ROW}), row_slots=int(PER_ROW in state))


@functools.lru_cache(maxsize=256)
def unpack_rule(packed: bytes) -> Rule:
    try:
        rule = Rule(*msgpack.unpackb(packed, use_list=False)) if packed else Rule()
        coding, threshold = rule.compression
        described = Compression(Coding(coding), threshold).as_dict()
        rule = rule._replace(compression=checked_compression(described))
        if rule.quorum is not None:
            workers, grace_s = rule.quorum
            if not (workers >= 0 and grace_s >= 0):
                raise ValueError("a negative quorum or grace time")
            rule = rule._replace(quorum=Quorum(workers, grace_s))
        if rule.optimizer in ("", UPDATER):
            return rule._replace(settings={})
        return rule._replace(settings=checked_settings(rule.optimizer, rule.settings))
    except (AttributeError, TypeError, ValueError, msgpack.UnpackException) as error:
        raise ProtocolError(f"malformed update rule: {error}") from None


def checked_settings(optimizer: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """All settings of an optimizer as plain numbers, in one order, with defaults for those not given."""
    if optimizer not in OPTIMIZERS:
        raise Mismatch(f"unknown optimizer {optimizer!r}. The servers have {', '.join(OPTIMIZERS)}.")
    defaults = OPTIMIZERS[optimizer]
    if unknown := given.keys() - defaults.keys():
        raise Mismatch(f"{optimizer} has no setting {min(unknown)!r}. It has {', '.join(sorted(defaults))}.")
    settings = {name: _checked(name, given.get(name, default), default) for name, default in defaults.items()}
    if settings.get("nesterov") and (not settings["momentum"] or settings["dampening"]):
        raise Mismatch("nesterov needs a momentum, and no dampening")
    return settings


def _checked(name: str, value: Any, default: Any) -> Any:
    if isinstance(default, bool):
        if value not in (True, False):
            raise Mismatch(f"{name} must be True or False, not {value!r}")
        return bool(value)
    if isinstance(default, tuple):
        betas = tuple(_checked(name, one, 0.0) for one in value) if isinstance(value, tuple | list) else ()
        if len(betas) != 2 or max(betas) >= 1:
            raise Mismatch(f"{name} must be two numbers from 0 up to 1, not {value!r}")
        return betas
    if value is None and default is None:
        return None
    # A scheduler may keep the learning rate in a tensor and change it in place, so read the number now.
    number = value.item() if math.prod(getattr(value, "shape", [0])) == 1 else value
    lowest = -math.inf if name == "rescale_grad" else 0
    if not isinstance(number, numbers.Real) or not math.isfinite(number) or number < lowest:
        raise Mismatch(f"{name} must be a finite number{'' if lowest else ', 0 or more'}, not {value!r}")
    return float(number)
