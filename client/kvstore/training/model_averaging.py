"""Merges the models of workers that have trained independently: each pushes its change and pulls the result.

The servers hold the model. A worker pushes `start - present`, which points the way a gradient does, so any
server optimizer can apply it. SGD with rate 1 on the mean change is plain averaging. Block momentum is SGD
with momentum on the sum of the changes, and DiLoCo is SGD with Nesterov momentum on their mean.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from kvstore.store import Handle, KVStore

_HALF_BITS = 32
# The largest change that still rounds to a finite float16 after its residual is added.
_FLOAT16_CHANGE_MAX = 65_000


def block_momentum_settings(
    momentum: float, learning_rate: float, *, nesterov: bool, blocks: float = 1
) -> dict[str, float]:
    """The settings with which "sgd", applied to the sum G of the changes, is CNTK's block update.

    CNTK has v ← βv + (1 − β)ηG, and subtracts v, or (1 + β)v for its Nesterov. Its β is `momentum`, m, to the
    power of the `blocks` really seen. SGD has b ← βb + sG, so with s = (1 − β)/(1 − m), v is (1 − m)ηb.
    """
    beta = momentum**blocks
    return {
        "lr": (1 - momentum) * learning_rate * (1 + beta if nesterov else 1),
        "momentum": beta,
        "rescale_grad": (1 - beta) / (1 - momentum) if momentum < 1 else 1.0,
    }


class ModuleBuffers(Mapping[str, Tensor]):
    """The buffers in a module's `state_dict()`, looked up at each use: a module may replace one."""

    def __init__(self, module: nn.Module) -> None:
        modules, saved = dict(module.named_modules()), module.state_dict(keep_vars=True)
        self._owners = {
            name: modules[name.rpartition(".")[0]]
            for name, buffer in module.named_buffers()
            if name in saved and buffer.layout is torch.strided
        }

    def __getitem__(self, name: str) -> Tensor:
        buffer: Tensor = getattr(self._owners[name], name.rpartition(".")[2])
        return buffer

    def __iter__(self) -> Iterator[str]:
        return iter(self._owners)

    def __len__(self) -> int:
        return len(self._owners)


class SharedModel:
    """Ties a worker's tensors to the model on the servers, and tracks their change since the last pull.

        shared = SharedModel(kv.scope("model"), dict(model.named_parameters()), ModuleBuffers(model))
        shared.broadcast()
        while ...:
            shared.pushpull(weight=train_alone(model))

    The parameters are the keys of `kv`, which should hold nothing else: its optimizer (plain averaging until
    `kv.set_optimizer` says otherwise) and its compression apply to their changes. Buffers, of any dtype, are
    never optimized or compressed: each becomes the weighted mean, rounded if it holds integers.

    The constructor does not communicate. Begin with `init` and `pull`, or with `broadcast`.
    """

    def __init__(
        self,
        kv: KVStore,
        parameters: Mapping[str, Tensor],
        buffers: Mapping[str, Tensor] | None = None,
        *,
        op: str = "mean",
    ) -> None:
        """`op` says what the optimizer gets: the weighted "mean" of the changes, or their weighted "sum"."""
        self.kv = kv
        self.parameters = dict(parameters)
        self.buffers = {} if buffers is None else buffers
        self.start = {
            name: parameter.detach().clone(memory_format=torch.contiguous_format)
            for name, parameter in parameters.items()
        }
        """The parameters as they were last pulled."""
        self._op = op
        self._were_not_finite: dict[str, Tensor] = {}
        self._buffer_store = kv.scope("buffers")
        self._priorities = [-1 - position for position in range(len(parameters))]
        kv.set_optimizer("sgd", lr=1.0)

    def init(self) -> None:
        """Give the servers rank 0's tensors, unless they hold the model already. Changes no tensor."""
        self.kv.init(list(self.parameters), [parameter.detach() for parameter in self.parameters.values()])
        if self.buffers:
            self._buffer_store.init(list(self.buffers), self._wide_buffers())

    def broadcast(self) -> None:
        """Make rank 0's tensors the servers' model and every worker's. All workers call it."""
        values, wide = [parameter.detach() for parameter in self.parameters.values()], self._wide_buffers()
        handle = self.kv.broadcast(
            list(self.start), values, list(self.start.values()), self._priorities, async_op=True
        )
        if wide:
            self._buffer_store.broadcast(list(self.buffers), wide, wide)
        self._install(handle, wide)

    def push(self, weight: float = 1) -> Handle:
        """Start to send what has changed since the last pull. A `weight` of 0 abstains, and sends no data.

        The tensors may be changed at once. The handle's `weight` lists the round's total for each parameter.
        """
        if self.buffers:
            self._buffer_store.push(list(self.buffers), self._wide_buffers(), op="mean", weight=weight)
        handle: Handle = self.kv.push(
            list(self.start),
            self._changes(weight),
            self._priorities,
            op=self._op,
            weight=weight,
            async_op=True,
        )
        return handle

    def pull(self) -> None:
        """Fill the tensors with the outcome of this worker's latest push, and measure changes from there."""
        wide = self._wide_buffers()
        handle = self.kv.pull(list(self.start), list(self.start.values()), self._priorities, async_op=True)
        if wide:
            self._buffer_store.pull(list(self.buffers), wide)
        self._install(handle, wide)

    def pushpull(self, weight: float = 1) -> float:
        """`push` and `pull`, with both directions of the link in use at once. Returns the total weight."""
        wide = self._wide_buffers()
        handle = self.kv.pushpull(
            list(self.start),
            self._changes(weight),
            list(self.start.values()),
            self._priorities,
            op=self._op,
            weight=weight,
            async_op=True,
        )
        if wide:
            self._buffer_store.pushpull(list(self.buffers), wide, op="mean", weight=weight)
        self._install(handle, wide)
        return float(min(handle.weight))

    def not_finite(self) -> str | None:
        """Name the first tensor whose push would put inf or NaN into the model.

        Buffer values that were already not finite at the last pull, as in a mask, do not count.
        """
        in_float16 = (self.kv.gradient_compression or {}).get("type") == "fp16"
        for name, parameter in self.parameters.items():
            change = (self.start[name] - parameter.detach()).abs()
            if not (change < (_FLOAT16_CHANGE_MAX if in_float16 else math.inf)).all():
                return name
        for name, buffer in self.buffers.items():
            if not (buffer.isfinite() | self._were_not_finite.get(name, False)).all():
                return name
        return None

    def _changes(self, weight: float) -> list[Tensor | None]:
        return [
            _change(self.start[name], parameter) if weight else None
            for name, parameter in self.parameters.items()
        ]

    def _wide_buffers(self) -> list[Tensor]:
        return [widened(buffer.detach()) for buffer in self.buffers.values()]

    def _install(self, handle: Handle, wide: list[Tensor]) -> None:
        handle.wait()
        with torch.no_grad():
            for name, parameter in self.parameters.items():
                parameter.copy_(self.start[name])
            for buffer, mean in zip(self.buffers.values(), wide, strict=True):
                buffer.copy_(_narrowed(mean, buffer.dtype))
        finite = {name: buffer.isfinite() for name, buffer in self.buffers.items()}
        self._were_not_finite = {name: ~mask for name, mask in finite.items() if not mask.all()}


def _change(start: Tensor, present: Tensor) -> Tensor | None:
    """None for a frozen parameter, which the servers' momentum and weight decay then leave alone."""
    if isinstance(present, nn.Parameter) and not present.requires_grad and torch.equal(start, present):
        return None
    return start - present.detach()


def widened(buffer: Tensor) -> Tensor:
    """A float64 or complex128 copy for averaging. The mean of equal values rounds back to that value."""
    if buffer.dtype is torch.int64:  # Too long for one float64.
        return torch.stack([buffer >> _HALF_BITS, buffer & (2**_HALF_BITS - 1)]).double()
    return buffer.to(torch.complex128 if buffer.is_complex() else torch.float64, copy=True)


def _narrowed(mean: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype is torch.int64:
        high, low = mean
        whole: Tensor = high.floor().long() << _HALF_BITS
        return whole + torch.round(high % 1 * 2**_HALF_BITS + low).long()
    return mean if dtype.is_floating_point or dtype.is_complex else mean.round()
