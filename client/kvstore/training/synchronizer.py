"""Everything that keeps one model in step with its copies on the other workers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from kvstore.store import steps_of
from kvstore.training import lazy, replicas, structure
from kvstore.training.backward import BackwardHooks
from kvstore.training.exchange import GradientExchange
from kvstore.training.server_updates import ServerUpdates

if TYPE_CHECKING:
    from kvstore import KVStore

_ASYNC_NEEDS_SERVERS = (
    "a dist_async store has no rounds in which to average gradients. Have the servers update every trained "
    "parameter, with DistributedOptimizer(optimizer, model, update_on_kvstore=True), or use dist_sync."
)


@dataclass
class _Join:
    throw_on_early_termination: bool
    source: int = 0  # The highest rank that had data in the latest round. DDP chooses the same.


class Synchronizer:
    """It does not refer to the wrapper, so that dropping the wrapper removes the hooks at once."""

    def __init__(self, kv: KVStore, module: nn.Module, *, prioritize: bool, sync_buffers: bool) -> None:
        """Communicates nothing yet. `kv` is the model's own scope."""
        ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
        self._kv = kv
        self._steps = steps_of(kv)
        self._parameters = {name: p for name, p in module.named_parameters() if name not in ignored}
        self._named_buffers = {
            name: b for name, b in module.named_buffers() if name not in ignored and b.layout is torch.strided
        }
        self._census = structure.Census(module)
        sparse = structure.with_sparse_gradients(module)
        self.sync_buffers = sync_buffers
        self.exchange = GradientExchange(kv, self._parameters, sparse=sparse, prioritize=prioritize)
        self.hooks = BackwardHooks(self.exchange, self._on_round_begin, self._on_round_end)
        self._buffers = replicas.BufferCopy(kv, module, self._named_buffers)
        self._servers: list[ServerUpdates] = []
        self._join: _Join | None = None
        self._forward_was_seen = False

    def start(self, *, with_buffers: bool) -> None:
        """Check that all workers have this model, and give them rank 0's values."""
        structure.check_same_model(self._kv, self._parameters, self._named_buffers if with_buffers else {})
        self._copy_model(0, with_buffers=with_buffers)

    def assign(self, optimizer: Optimizer, name: str, *, on_servers: bool) -> ServerUpdates | None:
        """Have `optimizer` update its parameters from now on. All workers call this."""
        if any(servers.optimizer is optimizer for servers in self._servers):
            raise ValueError("this optimizer's state is already on the servers. Wrap a new optimizer.")
        if self.exchange.asynchronous and not on_servers:
            raise ValueError(_ASYNC_NEEDS_SERVERS)
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        slots = [slot for slot in self.exchange.slots if id(slot.parameter) in held]
        if any(slot.awaits_step for slot in slots):
            raise RuntimeError("the servers have updated these parameters. Call the last optimizer's step().")
        if on_servers:
            self.exchange.settle()
            scope = self._kv.scope(name, inherit_compression=True)
            self._servers.append(ServerUpdates(scope, optimizer, self.exchange))
            return self._servers[-1]
        if taken_back := [slot for slot in slots if slot.updated_in is not None]:
            self.exchange.land(taken_back)
            for slot in taken_back:
                slot.updated_in = None
        return None

    def reunite(self) -> None:
        """On an asynchronous store: wait for all workers, and give each the weights that they have made."""
        self.settle()
        self._kv.barrier()
        for servers in self._servers:
            servers.pull_weights()
        self._kv.barrier()  # Or a fast worker's next step could reach a slow one's pull.

    def before_forward(self) -> None:
        if torch.is_grad_enabled():
            self._steps.begin()
        self.hooks.before_forward()
        self._buffers.receive()
        self._forward_was_seen = True

    def settle(self) -> None:
        self.exchange.settle()
        self._buffers.receive()

    @contextlib.contextmanager
    def join(self, *, divide_by_initial_world_size: bool, throw_on_early_termination: bool) -> Iterator[None]:
        if self._kv.elastic:
            raise RuntimeError("an elastic job needs no join(): a worker that runs out of data just leaves")
        if self._join is not None:
            raise RuntimeError("this model is already inside join()")
        if throw_on_early_termination and self.exchange.asynchronous:
            raise ValueError("throw_on_early_termination needs steps in common, and dist_async has none")
        for servers in self._servers:
            servers.reconcile()  # A worker without any data would not get to it.
        self._join = join = _Join(throw_on_early_termination)
        try:
            yield
            if self.exchange.asynchronous:
                self.reunite()
                if self.sync_buffers:
                    self._copy_buffers(0)
                return
            self.settle()
            while self._poll(join, has_data=False):
                self.exchange.stand_in(weight=1 if divide_by_initial_world_size else 0)
                if self.sync_buffers:
                    self._buffers.send(join.source)
            self._copy_model(join.source, with_buffers=self.sync_buffers)
        finally:
            self._join = None

    def _poll(self, join: _Join, *, has_data: bool) -> bool:
        """Whether any worker has data for another round."""
        highest = np.array([self._kv.rank, -1] if has_data else [-1, self._kv.rank], np.int64)
        self._kv.all_reduce(highest, op="max")
        with_data, without_data = highest.tolist()
        if with_data < 0:
            return False
        if without_data >= 0 and join.throw_on_early_termination:
            raise RuntimeError(f"rank {without_data} exhausted its inputs while rank {with_data} had more")
        join.source = with_data
        return True

    def _on_round_begin(self) -> None:
        self._steps.begin()  # If the script calls `model.module`, we have seen no forward pass.
        self._census.check()
        for servers in self._servers:
            servers.reconcile()
        if self.exchange.asynchronous:
            with lazy.unguarded():
                if any(s.updated_in is None and s.parameter.requires_grad for s in self.exchange.slots):
                    raise RuntimeError(_ASYNC_NEEDS_SERVERS)
        elif self._join is not None:
            self._poll(self._join, has_data=True)

    def _on_round_end(self) -> None:
        if self.sync_buffers and not self.exchange.asynchronous:
            self._buffers.send(0 if self._join is None else self._join.source)
            if not self._forward_was_seen:  # The script calls `model.module`, so this is our only chance.
                self._buffers.receive()
        self._forward_was_seen = False

    def _copy_model(self, source: int, *, with_buffers: bool) -> None:
        replicas.copy_parameters(self._kv, self.exchange.slots, source)
        if with_buffers:
            self._copy_buffers(source)

    def _copy_buffers(self, source: int) -> None:
        self._buffers.send(source)
        self._buffers.receive()
