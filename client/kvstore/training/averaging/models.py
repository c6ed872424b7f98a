"""Merges the models of workers that have trained independently: each pushes its change and pulls the result.

The servers hold the model. A worker pushes `start - present`, which points the way a gradient does, so any
server optimizer can apply it. SGD with rate 1 on the mean change is plain averaging. Block momentum is SGD
with momentum on the sum of the changes, and DiLoCo is SGD with Nesterov momentum on their mean.
"""

import itertools
import math
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from kvserver.wire.update_rules import Quorum
from kvstore.store import Handle, KVStore, lowlevel
from kvstore.training.averaging.buffers import moved_buffer, moved_on, narrowed, widened
from kvstore.training.averaging.overshoot import Overshoot
from kvstore.training.digests import differ
from kvstore.training.shards.tensors import Shards, local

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


@dataclass
class Merge:
    """An exchange of some of the model's tensors, from when it begins until its outcome is in them."""

    names: list[str]
    buffers: dict[str, Tensor]
    """The buffers as `widened` copies, which the means overwrite when they arrive."""
    handles: list[Handle] = field(default_factory=list)
    means: tuple[list[str], Handle] | None = None
    """The buffers that are being averaged, and their handle."""

    @property
    def has_arrived(self) -> bool:
        return all(lowlevel.is_delivered(handle) for handle in self.handles)

    def wait(self) -> None:
        for handle in self.handles:
            handle.wait()
        if self.means is not None:
            (names, handle), self.means = self.means, None
            for name, weight in zip(names, handle.weight, strict=True):
                if not weight:  # The servers have only the last mean, and the buffer may have changed since.
                    self.buffers.pop(name, None)


class SharedModel:
    """Ties a worker's tensors to the model on the servers, and tracks their change since the last pull.

        shared = SharedModel(kv.scope("model"), dict(model.named_parameters()), ModuleBuffers(model))
        shared.broadcast()
        while ...:
            shared.pushpull(weight=train_alone(model))

    The parameters are the keys of `kv`, which should hold nothing else: its optimizer (plain averaging until
    `kv.set_optimizer` says otherwise) and its compression apply to their changes. Buffers, of any dtype, are
    never optimized or compressed: each becomes the weighted mean, rounded if it holds integers. So do
    `others`, in a merge that names them. A parameter of integers is handed out, but never pushed.

    The constructor does not communicate. Begin with `init` and `pull`, or with `broadcast`.
    """

    def __init__(
        self,
        kv: KVStore,
        parameters: Mapping[str, Tensor],
        buffers: Mapping[str, Tensor] | None = None,
        others: Mapping[str, Tensor] | None = None,
        *,
        op: str = "mean",
    ) -> None:
        """`op` says what the optimizer gets: the weighted "mean" of the changes, or their weighted "sum"."""
        self.kv = kv
        self._whole = dict(parameters)
        self.parameters = Shards(self._whole)
        self.buffers = {} if buffers is None else buffers
        self.averaged: Mapping[str, Tensor] = Shards(ChainMap(others or {}, self.buffers))  # type: ignore[arg-type]
        self.start = {
            name: parameter.detach().clone(memory_format=torch.contiguous_format)
            for name, parameter in self.parameters.items()
        }
        """The parameters as they were last pulled."""
        self.overshoot = Overshoot(kv)
        self._op = op
        self._pushed = {name for name, one in parameters.items() if is_trainable(one)} | set(self.buffers)
        self._were_not_finite: dict[str, Tensor] = {}
        self._buffer_store = kv.scope("buffers")
        self._priorities = {name: -1 - position for position, name in enumerate(parameters)}
        kv.set_optimizer("sgd", lr=1.0)

    def compress_replies(self) -> None:
        """Under compression, have the servers reply with only the model's change. All workers call it."""
        lowlevel.set_rule(self.kv, pulls_changes=True)

    def set_quorum(self, quorum: Quorum | None) -> None:
        for store in (self.kv, self._buffer_store):
            lowlevel.set_rule(store, quorum=quorum)

    def init(self) -> None:
        """Give the servers rank 0's tensors, unless they hold the model already. Changes no tensor."""
        self.kv.init(list(self.parameters), [parameter.detach() for parameter in self.parameters.values()])
        if wide := self._new_merge().buffers:
            self._buffer_store.init(list(wide), list(wide.values()))

    def broadcast(self) -> None:
        """Make rank 0's tensors the servers' model and every worker's. All workers call it."""
        merge = self._new_merge()
        values = [parameter.detach() for parameter in self.parameters.values()]
        merge.handles.append(self.kv.broadcast(merge.names, values, *self._outs(merge), async_op=True))
        if wide := list(merge.buffers.values()):
            self._buffer_store.broadcast(list(merge.buffers), wide, wide)
        self.install(merge)

    def push(self, weight: float = 1) -> Handle:
        """Start to send what has changed since the last pull. A `weight` of 0 abstains, and sends no data.

        The tensors may be changed at once. The handle's `weight` lists the round's total for each parameter.
        """
        merge = self._new_merge(self._pushed)
        if merge.buffers:
            self._buffer_store.push(
                list(merge.buffers), list(merge.buffers.values()), op="mean", weight=weight
            )
        changes, priorities = self._changes(merge, weight), self._outs(merge)[1]
        handle: Handle = self.kv.push(
            merge.names, changes, priorities, op=self._op, weight=weight, async_op=True
        )
        return handle

    def pull(self) -> None:
        """Fill the tensors with the outcome of this worker's latest push, and measure changes from there."""
        merge = self._new_merge()
        merge.handles.append(self.kv.pull(merge.names, *self._outs(merge), async_op=True))
        if merge.buffers:
            self._buffer_store.pull(list(merge.buffers), list(merge.buffers.values()))
        self.install(merge)

    def pushpull(self, weight: float = 1) -> float:
        """`push` and `pull`, with both directions of the link in use at once. Returns the total weight."""
        self.install(merge := self.begin(weight))
        return float(min(merge.handles[0].weight))

    def begin(
        self,
        weight: float,
        names: Collection[str] | None = None,
        skipped_rounds: int = 0,
        replaced: Collection[str] = (),
    ) -> Merge:
        """Begin a `pushpull` of these tensors, or of all but `others`. They may be changed at once.

        It sends no change for the parameters that are about to be `replaced`.
        """
        merge = self._new_merge(self._pushed if names is None else names)
        if skipped_rounds:
            lowlevel.declare(self._buffer_store, merge.buffers)
            lowlevel.skip_rounds(self.kv, merge.names, skipped_rounds)
            lowlevel.skip_rounds(self._buffer_store, list(merge.buffers), skipped_rounds)
        if merge.names:
            changes = self._changes(merge, weight, replaced)
            merge.handles.append(
                self.kv.pushpull(
                    merge.names, changes, *self._outs(merge), op=self._op, weight=weight, async_op=True
                )
            )
        if wide := list(merge.buffers.values()):
            # Not in place: a late worker's reply may come before its push has left.
            keys, sent = list(merge.buffers), [buffer.clone() for buffer in wide]
            handle = self._buffer_store.pushpull(keys, sent, wide, op="mean", weight=weight, async_op=True)
            merge.handles.append(handle)
            merge.means = keys, handle
        return merge

    def withdraw(self, merge: Merge, ids: Collection[int]) -> None:
        """Have a merge leave the tensors with these ids alone, since another has just averaged them."""
        merge.buffers = {
            name: one for name, one in merge.buffers.items() if id(self.averaged[name]) not in ids
        }

    def install(self, merge: Merge, sent: Mapping[str, Tensor] | None = None, own_share: float = 0) -> None:
        """Wait for a merge, and put its outcome into the tensors.

        If they have been trained since it began, pass the `snapshot` from then, and that change is added to
        the result. `own_share` moves the result that far back towards the parameters that were sent.
        """
        merge.wait()
        with torch.no_grad():
            for name in merge.names:
                parameter, outcome = self.parameters[name], self.start[name]
                if sent is not None:
                    before = sent[name].to(outcome.device)
                    outcome = moved_on(
                        outcome.lerp(before, own_share) if own_share else outcome, before, parameter
                    )
                    self.overshoot.note_lag(name, self.start[name], outcome)
                parameter.copy_(outcome)
            for name, mean in merge.buffers.items():
                buffer = self.averaged[name]
                buffer.copy_(
                    narrowed(mean, buffer.dtype) if sent is None else moved_buffer(mean, sent[name], buffer)
                )
                if (finite := buffer.isfinite()).all():
                    self._were_not_finite.pop(name, None)
                else:
                    self._were_not_finite[name] = ~finite

    @torch.no_grad()
    def restart(self, names: list[str], source: int, loaded: Mapping[str, Tensor]) -> None:
        """Make the values that rank `source` has loaded into these parameters the model. All workers call it.

        `loaded` has what this worker has loaded, if anything. Its training since then is added.
        """
        starts = [self.start[name] for name in names]
        offered = [loaded[name].to(self.start[name]) if self.kv.rank == source else None for name in names]
        lowlevel.broadcast_from(self.kv, source, names, offered, starts)
        for name, start in zip(names, starts, strict=True):
            parameter = self.parameters[name]
            if name not in loaded:
                parameter.copy_(start)
            elif not torch.equal(start, before := loaded[name].to(start)):
                parameter.copy_(moved_on(start, before, parameter))
        self.overshoot.restart(names)

    def moved(self) -> list[str]:
        """The parameters that are not as they were last pulled."""
        differing = differ(list(self.start.values()), list(self.parameters.values()))
        return list(itertools.compress(self.start, differing))

    def state_dict(self) -> dict[str, Any]:
        """The servers' model and optimizer state, and the residuals. One worker may call it alone."""
        return {
            "start": [start.clone() for start in self.start.values()],
            "servers": [self.kv.get_optimizer_state(name) for name in self.start],
            "residuals": lowlevel.residuals(self.kv).state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """All workers call it, once the optimizer is set. It changes no parameter."""
        self.kv.broadcast(list(self.start), state["start"], list(self.start.values()))
        for name, on_servers in zip(self.start, state["servers"], strict=True):
            self.kv.set_optimizer_state(name, on_servers)
        lowlevel.residuals(self.kv).restore(state.get("residuals"), with_servers=self.kv.is_main)

    def snapshot(self, merge: Merge) -> dict[str, Tensor]:
        """Copies of the tensors of a merge that has just begun."""
        parameters = {name: self.parameters[name].detach().clone() for name in merge.names}
        return parameters | {name: widened(self.averaged[name].detach()) for name in merge.buffers}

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

    def _new_merge(self, names: Collection[str] | None = None) -> Merge:
        return Merge(
            [name for name in self.parameters if names is None or name in names],
            {
                name: widened(self.averaged[name].detach())
                for name in (self.buffers if names is None else self.averaged)
                if names is None or name in names
            },
        )

    def _outs(self, merge: Merge) -> tuple[list[Tensor], list[int]]:
        """Where the parameters are pulled to, and their priorities."""
        return [self.start[name] for name in merge.names], [self._priorities[name] for name in merge.names]

    def _changes(self, merge: Merge, weight: float, replaced: Collection[str] = ()) -> list[Tensor | None]:
        changes = {
            name: _change(self.start[name], self._whole[name]) if weight and name not in replaced else None
            for name in merge.names
        }
        self.overshoot.before_push(self.start, changes)
        return list(changes.values())


def is_trainable(parameter: Tensor) -> bool:
    """Whether its dtype can have a gradient, as that of a quantized weight cannot."""
    return parameter.is_floating_point() or parameter.is_complex()


def _change(start: Tensor, present: Tensor) -> Tensor | None:
    """None for a frozen parameter, which the servers' momentum and weight decay then leave alone."""
    own = local(present).detach()
    if isinstance(present, nn.Parameter) and not present.requires_grad and torch.equal(start, own):
        return None
    change: Tensor = start - own
    return change
