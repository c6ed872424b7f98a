"""The optimizers that torch lacks, in NumPy. They use only exactly rounded operations."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kvserver.wire.dtypes import Array
from kvserver.wire.update_rules import PER_ROW, Rule

Settings = Mapping[str, Any]


def step(rule: Rule, weights: Array, gradient: Array, slots: dict[str, Array]) -> None:
    if rule.settings["maximize"]:
        np.negative(gradient, out=gradient)
    if decay := rule.settings["weight_decay"]:
        gradient += decay * weights
    KERNELS[rule.optimizer](rule.settings, weights, gradient, slots)


def _rowwise_adagrad(settings: Settings, weights: Array, gradient: Array, slots: dict[str, Array]) -> None:
    sums = slots[PER_ROW].real
    rows = gradient.reshape(len(sums), -1)
    sums += np.einsum("ij,ij->i", rows, rows) / rows.shape[1]
    rows *= (settings["lr"] / (np.sqrt(sums) + settings["eps"]))[:, None]
    weights -= gradient


def _ftrl(settings: Settings, weights: Array, gradient: Array, slots: dict[str, Array]) -> None:
    """FTRL-Proximal, of McMahan and others (KDD 2013)."""
    if not (rate := settings["lr"]):
        return
    n, z = (slots[name].view(weights.dtype) for name in "nz")
    root_before = np.sqrt(n)
    n += gradient * gradient
    root = np.sqrt(n)
    z += gradient - (root - root_before) / rate * weights
    shrunk = z.clip(-settings["l1"], settings["l1"]) - z
    weights[:] = 0
    np.divide(shrunk, (settings["beta"] + root) / rate + settings["l2"], out=weights, where=shrunk != 0)


KERNELS: dict[str, Callable[[Settings, Array, Array, dict[str, Array]], None]] = {
    "rowwise_adagrad": _rowwise_adagrad,
    "ftrl": _ftrl,
}
