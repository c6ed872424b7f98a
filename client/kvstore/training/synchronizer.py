"""Keeps one model's parameters and buffers in sync with its replicas on the other workers."""

import gc
import weakref
from collections.abc import Callable

import torch
from torch import nn
from torch.optim import Optimizer

from kvserver.features import Feature, require_compatible
from kvstore.store import KVStore, lowlevel
from kvstore.torch_internals import internals
from kvstore.training import lazy, model_broadcast, model_structure, step_checks
from kvstore.training.backward.hooks import BackwardHooks
from kvstore.training.codec_guard import CodecGuard
from kvstore.training.exchange.gradients import GradientExchange
from kvstore.training.exchange.host_group import HostGroup, find_host_group
from kvstore.training.exchange.parameters.transfer import server_update_error
from kvstore.training.server_optimizer.updates import ServerUpdates
from kvstore.training.shards.fsdp import FullySharded
from kvstore.training.shards.place import ShardPlace, find_place
from kvstore.training.shards.tensors import is_sharded
from kvstore.training.uneven_inputs import NextCall, UnevenInputs

_closed: weakref.WeakSet[GradientExchange] = weakref.WeakSet()
"""The exchanges of deleted wrappers. Each is in a reference cycle with its parameters."""


class Synchronizer:
    """Holds no reference to the wrapper, so that deleting the wrapper removes the hooks at once."""

    def __init__(
        self,
        kv: KVStore,
        module: nn.Module,
        *,
        prioritize: bool,
        sync_buffers: bool,
        compare_every: int | None,
        place: ShardPlace | None,
    ) -> None:
        """`kv` is the model's own scope. It communicates only to find a sharded model's `place`."""
        if _closed:
            # Free deleted models now, here and on the servers. Python rarely runs a full collection.
            _closed.clear()
            gc.collect()
        self.ignored = ignored = internals.ignored_by_ddp(module)
        self.after_a_change = "Change the model before wrapping it, or wrap it again."
        """The advice in the error for a parameter that has no hook. Integrations set their own."""
        self._may_be_lazy = lazy.is_safe()
        lazy.let_compiler_accept_guards()
        self.fsdp = FullySharded(module)
        self._everyone = kv
        self._module = module
        self._steps, self._features = lowlevel.job(kv).steps, lowlevel.job(kv).features
        self._parameters = {name: p for name, p in module.named_parameters() if name not in ignored}
        self._named_buffers = {
            name: b
            for name, b in module.named_buffers()
            if name not in ignored and b.layout is torch.strided and not is_sharded(b)
        }
        self.place = place = place or find_place(kv, self._parameters, self.fsdp)
        whole = place.ranks is None
        self._features += () if whole else (Feature.SHARDED,)
        self.members = model_structure.Members(module, self.fsdp)
        self.sync_buffers = sync_buffers
        self.exchange = GradientExchange(
            kv,
            self._parameters,
            sparse=model_structure.with_sparse_gradients(module) if whole else (),
            embeddings=model_structure.embedding_weights(module) if whole else (),
            prioritize=prioritize,
            compare_every=compare_every,
            place=place,
            fsdp=self.fsdp.records,
        )
        self._kv = self.exchange.kv
        self.hooks = BackwardHooks(self.exchange, self.fsdp, self._on_round_begin, self._on_round_end)
        self._buffers = model_broadcast.BufferCopy(self._kv, module, self._named_buffers)
        self._servers: list[ServerUpdates] = []
        self._host_group: HostGroup | None = None
        self.joining: UnevenInputs | None = None
        self._forward_was_seen = self._forward_had_graph = self._had_round = self._released = False
        self._members: tuple[int, ...] | None = None
        """The job's members when the last round ended. None until this model has first communicated."""
        self.buffers_due = False
        self._rounds = 0
        self._tell_learner: Callable[[], None] | None = None
        self._codec_guard: CodecGuard | None = None
        step_checks.watch(self)
        lowlevel.free_with(kv, self.exchange)

    def release(self) -> None:
        """Finish, and let each worker go on alone with the model, as after a framework's training."""
        self.exchange.finish_pending()
        self._released = True
        self.close()

    def close(self) -> None:
        self.hooks.remove()
        self._codec_guard = None
        _closed.add(self.exchange)
        # Nothing can diverge if this is a copy that was never trained, or if there is only one worker.
        shared = self._members is not None and len(self._members) > 1 and not self._released
        step_checks.unwatch(self, self._module if shared else None)

    def averages(self, parameter_ids: set[int]) -> bool:
        return not self.hooks.parameter_ids.isdisjoint(parameter_ids)

    def before_step(self, optimizer: Optimizer) -> None:
        """Raise if gradients were missed. No round is normal in `no_sync()` or with several optimizers."""
        self.hooks.raise_late_error()
        had_round, self._had_round = self._had_round, False
        if had_round or self._members is None:
            return
        held = step_checks.parameter_ids(optimizer)
        if held.isdisjoint(map(id, self._module.parameters())):
            return
        self._refuse_new_parameters()
        lost = self.hooks.lost()
        if missed := [
            one for one in lost if id(one.parameter) in held and lazy.get_gradient(one.parameter) is not None
        ]:
            raise RuntimeError(
                f"the gradient of {missed[0].name!r} was not averaged, since the parameter has been "
                f"converted to another dtype or device after wrapping. {self.after_a_change}"
            )

    def start(self, *, with_buffers: bool) -> None:
        """Check that all workers have this model, and give them rank 0's values."""
        model_structure.check_same_model(
            self._everyone, self._parameters, self._named_buffers if with_buffers else {}
        )
        self.exchange.scaling.compare_norms(self._parameters.values())
        if self.place.ranks is None:
            self._host_group = find_host_group(self._kv, self._parameters.values())
        self._copy_model(0, with_buffers=with_buffers)
        self._members, self.buffers_due = self._steps.members, True

    def assign(self, optimizer: Optimizer, name: str, *, on_servers: bool) -> ServerUpdates | None:
        """Have `optimizer` update its parameters from now on. All workers call this."""
        where = Feature.SERVER_OPTIMIZER if on_servers else Feature.WORKER_OPTIMIZER
        require_compatible(where, *self._features, error=ValueError)
        held = step_checks.parameter_ids(optimizer)
        slots = [slot for slot in self.exchange.slots if id(slot.parameter) in held]
        if any(slot.transfer.awaits_step for slot in slots):
            raise RuntimeError("the servers have updated these parameters. Call the last optimizer's step().")
        if on_servers:
            self.exchange.finish_pending()
            scope = self._kv.scope(name, inherit_compression=True)
            self._servers.append(ServerUpdates(scope, optimizer, self.exchange))
            return self._servers[-1]
        if taken_back := [slot for slot in slots if slot.transfer.updated_in is not None]:
            self.exchange.complete(taken_back)
            for slot in taken_back:
                slot.transfer.updated_in = None
        return None

    def sync_async_weights(self) -> None:
        """On an asynchronous store: wait for all workers, then pull the same weights on each."""
        self.exchange.finish_pending()
        self._kv.barrier()
        for servers in self._servers:
            servers.pull_weights()
        self._kv.barrier()  # Keeps a fast worker's next step out of a slow worker's pull.

    def before_forward(self, *, outermost: bool) -> None:
        """`outermost` says that no other wrapper's forward pass is running."""
        self._steps.require_loaded()
        if self._tell_learner is not None:
            self._tell_learner()
        has_graph = torch.is_grad_enabled()
        if not internals.in_backward():
            if has_graph and outermost and self.hooks.taken_over:
                self.hooks.reclaim()
            # This comes before `begin`, which in an elastic job needs all rounds to be closed.
            if self.buffers_due:
                self._sync_buffers_from_source(trains=has_graph and self._module.training)
            # As in DDP, except in eval mode: rank 0 may evaluate alone with gradients enabled.
            self.buffers_due = has_graph and self.hooks.enabled and self._module.training
            self._forward_was_seen, self._forward_had_graph = True, has_graph
        if has_graph:
            self._steps.begin()
        self.hooks.before_forward()

    def after_forward(self, output: object) -> None:
        # DDP decides this only now, and Lightning's manual optimization changes the setting in mid-pass.
        self.buffers_due &= self.hooks.enabled
        self.hooks.after_forward(output)

    def guard_codec(self) -> None:
        """Call it before the model may get residuals."""
        if self._codec_guard is None and self._kv.gradient_compression:
            self._codec_guard = CodecGuard([self._kv], self._parameters, self._module)

    def overlap_next_forward(self) -> None:
        """Let `backward()` return while gradients are in flight."""
        self.hooks.overlap, self.exchange.scaling.enabled = self._may_be_lazy, True

    def allow_what_ddp_allows(self) -> None:
        """For a script that was written for torch's wrapper, and may train the bare model on one worker."""
        self.hooks.needs_wrapper_call = self.exchange.drift.only_warns = self._released = True

    def stop_averaging(self, before_forward: Callable[[], None]) -> None:
        """Leave the model to a learner, which keeps the replicas together in its own way."""
        self.release()
        self._features += (Feature.LEARNERS,)
        self._tell_learner = before_forward
        self.hooks.overlap = self.exchange.scaling.enabled = False
        self.sync_buffers, self.ignored = False, {name for name, _ in self._module.named_parameters()}

    def begin_scaling(self) -> bool:
        """Note that the script clips or unscales. Return whether the workers' own gradients can decide that.

        They cannot if a worker may give no data, or if another wrapper sends some.
        """
        exchange = self.exchange
        exchange.scaling.in_use = True
        if self.joining is not None and exchange.holds_gradients and not exchange.asynchronous:
            raise server_update_error("clipping, and a GradScaler, inside join()")
        return exchange.scaling.enabled and not (
            exchange.asynchronous or self.joining or self.hooks.taken_over
        )

    def begin_join(self, joining: UnevenInputs) -> None:
        require_compatible(Feature.JOIN, *self._features, error=RuntimeError)
        for servers in self._servers:
            servers.reconcile()  # A worker with no data never begins a round, which would do this.
        self.joining = joining
        self._buffers.forget_sent()

    def shadow_step(self) -> bool:
        """Take part in the others' next step without data. False if they have all finished too."""
        assert self.joining is not None
        self.exchange.finish_pending()
        while (what := self.joining.listen()) is NextCall.BUFFERS:
            self._follow(self.joining.source)
        if what is NextCall.GRADIENTS:
            self.exchange.shadow_step(self.joining.weight)
            self._rounds += 1
        return what is NextCall.GRADIENTS

    def end_join(self) -> None:
        """Once all workers have finished, give them the model of the one that finished last."""
        assert self.joining is not None
        if self.exchange.asynchronous:
            self.sync_async_weights()
            if self.sync_buffers:
                self._buffers.copy(0)
        else:
            self.exchange.finish_pending()
            self.exchange.drift.after_uneven_join |= self.joining.uneven
            self._copy_model(self.joining.source, with_buffers=self.sync_buffers)
        self.joining, self._members, self.buffers_due = None, self._steps.members, True

    def _refuse_new_parameters(self) -> None:
        """Each worker would train them alone, unless the model has been wrapped again."""
        if self.hooks.needs_wrapper_call:
            return  # As under DDP.
        for name, parameter in self.members.new_parameters():
            if parameter.requires_grad and not step_checks.is_averaged(parameter):
                raise RuntimeError(f"parameter {name!r} is newer than the wrapper. {self.after_a_change}")

    @property
    def _copies_buffers(self) -> bool:
        return bool(self._buffers) and self.sync_buffers and not self.exchange.asynchronous

    def _sync_buffers_from_source(self, *, trains: bool = False) -> None:
        # Skip this if the members changed: a new worker has just got the buffers, and expects no copy.
        if self._copies_buffers and self._members == self._steps.members:
            if self.joining is not None:
                self.joining.announce(NextCall.BUFFERS)
            self._follow(0 if self.joining is None else self.joining.source, may_guess=trains)
        self._buffers.forget_sent()

    def _on_round_begin(self) -> None:
        self._steps.begin()  # If the script calls `model.module`, we have seen no forward pass.
        self.exchange.host_group = self._host_group if self.joining is None else None
        self._refuse_new_parameters()
        self.guard_codec()
        for servers in self._servers:
            servers.begin_round()
        if self.exchange.asynchronous:
            with lazy.unguarded():
                if any(
                    s.transfer.updated_in is None and s.parameter.requires_grad for s in self.exchange.slots
                ):
                    require_compatible(Feature.WORKER_OPTIMIZER, *self._features, error=RuntimeError)
        elif self.joining is not None:
            self.joining.announce(NextCall.GRADIENTS)
        elif self._copies_buffers:
            self._buffers.send_ahead()

    def _on_round_end(self) -> None:
        self._members, self._had_round = self._steps.members, True
        self._rounds += 1
        self.buffers_due |= self._forward_had_graph
        # If the script calls `model.module`, no forward pass syncs the buffers, so do it here. Inside
        # `join()` that waits until the context ends.
        if not self._forward_was_seen and self.joining is None:
            self._sync_buffers_from_source()
        self._forward_was_seen = self._forward_had_graph = False

    def _copy_model(self, source: int, *, with_buffers: bool) -> None:
        model_broadcast.copy_parameters(self._kv, self.exchange.slots, source)
        if with_buffers:
            self._buffers.copy(source)

    def _follow(self, source: int, *, may_guess: bool = False) -> None:
        # In an elastic job workers have seen different numbers of rounds, but agree on the job's step.
        self._buffers.follow(source, self._kv.step if self._kv.elastic else self._rounds, may_guess=may_guess)
