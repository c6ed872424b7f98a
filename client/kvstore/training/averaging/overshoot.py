"""Keeps the residual of a coarse codec from carrying a weight past its goal.

A change that was not sent has not moved the model, so the worker makes it again, while its residual holds it
too. If each round goes a share p of the way, then after r rounds the residual holds r·p times the whole way.
Beyond twice the way, a weight ends further from its goal than it began, and training diverges.

Once a step of the model has gone too far, the worker's next change takes a share of it back. Over r rounds
those shares add up to r·p − 1. So each worker adds them up for each tensor, and drops that tensor's residual
at a half. A new change's noise is independent of that step, so noise alone seldom drops a residual.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvstore.store import KVStore, lowlevel

_TAKEN_BACK_MAX = 0.5
# A worker whose weights lag the model's step seems to undo that step without any training, so its lag is
# subtracted. But it also sees less of a true overshoot, so this share of the lag is added back.
_LAG_WEIGHT = 0.1


class _LastPush(NamedTuple):
    start: Tensor
    taken_back: float
    """The sum of the shares since the residual was last dropped."""
    lag: float = 0.0
    """The share of the next step that the worker's weights took back before it had trained from there."""


class Overshoot:
    def __init__(self, kv: KVStore) -> None:
        self.trained_after_step = 1.0
        """The share of a round's training that comes after the model's step has arrived."""
        self._kv = kv
        self._last: dict[str, _LastPush] = {}

    def before_push(self, start: Mapping[str, Tensor], changes: Mapping[str, Tensor | None]) -> None:
        """`changes` are measured from `start`."""
        rule = lowlevel.rule(self._kv)
        if not rule.compression.is_coarse:
            return
        too_full = []
        for name, change in changes.items():
            if change is None or not change.is_floating_point():
                continue
            taken_back = 0.0
            if (last := self._last.get(name)) is not None:
                answer = (_share(change, start[name], last.start) - last.lag) / self.trained_after_step
                share = min(max(answer + _LAG_WEIGHT * last.lag, 0), 1)
                if (taken_back := rule.residual_carried * last.taken_back + share) > _TAKEN_BACK_MAX:
                    too_full.append(name)
                    taken_back = share
            self._last[name] = _LastPush(start[name].clone(), taken_back)
        self._drop_residuals(too_full)

    def note_lag(self, name: str, start: Tensor, own: Tensor) -> None:
        """The model has stepped to `start`, but this worker goes on from its `own` values."""
        if (last := self._last.get(name)) is not None:
            self._last[name] = last._replace(lag=_share(start - own, start, last.start))

    def restart(self, names: list[str]) -> None:
        """Forget all that is known of these tensors' earlier values."""
        self._last = {name: last for name, last in self._last.items() if name not in names}
        self._drop_residuals(names)

    def state_dict(self) -> dict[str, Any]:
        return {name: tuple(last) for name, last in self._last.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._last = {name: _LastPush(*last) for name, last in state.items()}

    def _drop_residuals(self, names: list[str]) -> None:
        if names:
            lowlevel.residuals(self._kv).drop(names)


def _share(change: Tensor, start: Tensor, last_start: Tensor) -> float:
    """How much of the step from `last_start` to `start` the change takes back."""
    step = (start - last_start.to(start)).float()
    return float(torch.nan_to_num((change.contiguous() * step).sum() / step.square().sum(), 0, 0, 0))
