"""Turns autograd's backward passes into rounds of a gradient exchange: one round per outermost pass."""

from __future__ import annotations

import functools
import inspect
import logging
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils.hooks import RemovableHandle

from kvstore.torch_internals import callers, internals
from kvstore.training import lazy
from kvstore.training.backward.model_outputs import tensors_in
from kvstore.training.backward.tied_embeddings import last_uses
from kvstore.training.exchange.gradients import GradientExchange
from kvstore.training.exchange.parameters.slot import Slot
from kvstore.training.lazy import aliases
from kvstore.training.shards.fsdp import FullySharded
from kvstore.training.shards.tensors import local_gradient, sharded_like

logger = logging.getLogger("kvstore.training")

_CUSTOM_FUNCTION_FILE = inspect.getfile(torch.autograd.Function)

# By `id` of the parameter. A parameter in several wrappers passes to the one that was last made or called.
_hook_owners: weakref.WeakValueDictionary[int, BackwardHooks] = weakref.WeakValueDictionary()


@dataclass
class _Pass:
    """One outermost backward pass."""

    unread: set[Slot]  # Nothing was seen to read these between the last step and this pass.
    sends: bool = False
    gradients_seen: int = 0
    shards_seen: set[Slot] = field(default_factory=set)
    awaited: list[Slot] = field(default_factory=list)  # The pass waits for these before it ends.
    nested_tasks: dict[int, bool] = field(default_factory=dict)
    outer_hooks: list[RemovableHandle] = field(default_factory=list)


class BackwardHooks:
    """Sends each gradient as backward produces it.

    Autograd finishes a parameter's gradient at the parameter's first use in the forward pass, and works
    from the last use to the first. So the later a gradient appears, the sooner the next forward pass needs
    it, and counting gradients gives their priorities, whatever the order of declaration.
    """

    def __init__(
        self,
        exchange: GradientExchange,
        fsdp: FullySharded,
        on_begin: Callable[[], None],
        on_end: Callable[[], None],
    ) -> None:
        """`on_begin` and `on_end` are called before and after the gradients of each round are sent."""
        self.enabled = True
        self.overlap = False  # Whether backward may return while gradients are in flight.
        self.needs_wrapper_call = False  # Whether, as in DDP, a pass through the bare model sends nothing.
        self.late_error: Exception | None = None
        self.taken_over: list[Slot] = []  # Another wrapper has taken these over.
        self._exchange = exchange
        self._fsdp = fsdp
        self._on_begin, self._on_end = on_begin, on_end
        self._lock = threading.RLock()  # Each device has its own autograd thread.
        self._pass: _Pass | None = None
        self._leaf_hooks: list[tuple[Node, RemovableHandle]] = []
        self._enabled_at_forward: bool | None = None
        self._last_storage: dict[Slot, weakref.ref[torch.UntypedStorage]] = {}
        # A parameter holds its accumulator, and with it our hook, only weakly.
        self._hooks: dict[Slot, tuple[Node, RemovableHandle]] = {}
        for slot in exchange.slots:
            if slot.parameter.is_floating_point() or slot.parameter.is_complex():
                self._hook(slot)

    def remove(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1][1].remove()
        self._exchange.read_probe.end()

    def before_forward(self) -> None:
        if internals.in_backward():
            return  # Activation checkpointing is running the forward pass again.
        self.raise_late_error()
        self._abandon_failed_pass()
        if not torch.is_grad_enabled():
            # Some modules choose their inference kernel by the type of their parameters.
            self._exchange.finish_pending()
            return
        # As in DDP, what counts is the setting during the forward pass.
        self._enabled_at_forward = self.enabled and not self.needs_wrapper_call
        self._exchange.streams.note()
        if self.overlap:
            self._exchange.read_probe.begin()

    def use_present_setting(self) -> None:
        """Let `enabled` decide whether the next backward pass sends, whatever it was in the forward pass."""
        self._enabled_at_forward = self.enabled

    def after_forward(self, output: Any) -> None:
        """Hook the outputs, so that a backward pass that reaches no parameter here still joins the round."""
        if not torch.is_grad_enabled():
            return
        if self.needs_wrapper_call:
            self.use_present_setting()
        hook = functools.partial(self._on_output_gradient, self.enabled)
        outputs = list(tensors_in(output))
        tied = {
            self._hooks[slot][0]: slot for slot in self._exchange.tied_embeddings() if slot in self._hooks
        }
        for slot, user, place in last_uses(outputs, tied):
            user.register_hook(functools.partial(self._on_early_part, slot, place))
        for tensor in outputs:
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(hook)
            elif tensor.requires_grad and id(tensor) not in _hook_owners:
                # An input returned unchanged. Keep a reference, or its accumulator would be freed.
                node = get_gradient_edge(tensor).node
                self._leaf_hooks.append((node, node.register_prehook(hook)))

    def lost(self) -> list[Slot]:
        """The parameters whose hooks no longer fire, as after a change of dtype or device."""
        with lazy.unguarded(), torch.enable_grad():
            return [
                slot
                for slot, (accumulator, _) in self._hooks.items()
                if slot.parameter.requires_grad and get_gradient_edge(slot.parameter).node is not accumulator
            ]

    def reclaim(self) -> None:
        while self.taken_over:
            self._hook(self.taken_over.pop(0))

    @property
    def parameter_ids(self) -> set[int]:
        return {id(slot.parameter) for slot in self._hooks}

    def _hook(self, slot: Slot) -> None:
        parameter = slot.parameter
        if (earlier := _hook_owners.get(id(parameter))) is not None:
            earlier._exchange.finish_pending()
            for taken in [other for other in earlier._hooks if other.parameter is parameter]:
                earlier._hooks.pop(taken)[1].remove()
                if earlier is not self:
                    earlier.taken_over.append(taken)
        elif (watcher := lazy.watcher_of(parameter)) is not None:
            watcher.finish_pending()  # An update that a deleted wrapper has left.
        _hook_owners[id(parameter)] = self
        # A frozen parameter has no accumulator to ask for, but may be unfrozen later.
        trained = parameter.requires_grad
        with torch.enable_grad():
            accumulator = get_gradient_edge(parameter.requires_grad_()).node
        if slot.is_sharded:  # FSDP runs these hooks itself, after its reduce-scatter.
            handle = parameter.register_post_accumulate_grad_hook(
                functools.partial(self._on_shard_gradient, slot)
            )
        else:  # These run after the user's hooks on the tensor, so those see the local gradient.
            handle = accumulator.register_hook(functools.partial(self._on_gradient, slot))
        parameter.requires_grad_(trained)
        self._hooks[slot] = accumulator, handle

    @lazy.uncompiled
    def _on_output_gradient(self, synchronised: bool, _: Any) -> None:
        # False under `torch.autograd.grad`, which leaves `.grad` alone.
        if internals.backward.fills_all_gradients():
            with self._lock:
                this, _ = self._current_pass(synchronised)
                if synchronised:
                    self._open_round(this)

    @lazy.uncompiled
    def _on_gradient(self, slot: Slot, _: Any, incoming: tuple[Tensor | None]) -> None:
        if incoming[0] is None:
            return
        with self._lock:
            this, nested = self._current_pass(self.enabled and not self.needs_wrapper_call)
            if slot.guard.probing:
                slot.guard.end_probe(False)
                logger.warning("%r is read outside Python, so backward() waits for its gradient", slot.name)
            may_change = nested or (slot.is_sharded and _may_change(this, slot))
            if slot in this.unread:
                raise RuntimeError(
                    f"parameter {slot.name!r} got a gradient from values older than the last step. Either "
                    "the forward pass ran before that step, or it read the parameter by its address; for the "
                    "latter, call model.synchronize() before that read."
                )
            # Reentrant checkpointing runs a backward pass for each segment, and any later one may add to the
            # gradient. Only a parameter that is known to stay out of those is sent before the end.
            complete = slot.in_one_piece is True and not may_change
            slot.in_one_piece = slot.in_one_piece is not False and not may_change
            this.gradients_seen += 1
            slot.transfer.priority = min(this.gradients_seen - 1 - len(self._hooks), -1)
            if this.sends:
                self._offer(this, slot, incoming[0], complete)

    @lazy.uncompiled
    def _on_shard_gradient(self, slot: Slot, _: Tensor) -> None:
        if (gradient := lazy.get_gradient(slot.parameter)) is None:
            return
        # Unlike FSDP's, a gradient from autograd may be a term of a sum, or in memory that is still needed.
        if internals.backward.running_node() is self._hooks[slot][0]:
            with lazy.in_default_modes():
                gradient = sharded_like(slot.parameter, local_gradient(slot.parameter, gradient).clone())
            lazy.set_gradient(slot.parameter, gradient)
        self._on_gradient(slot, None, (gradient,))

    @lazy.uncompiled
    def _on_early_part(self, slot: Slot, place: int, parts: tuple[Tensor | None, ...], _: Any) -> Any:
        """Take an output layer's part of a tied embedding's gradient away from autograd, and send it."""
        part, parameter = parts[place], slot.parameter
        # Under `torch.autograd.grad` or `create_graph=True`, the script wants the gradient itself.
        if (
            part is None
            or part.is_sparse
            or torch.is_grad_enabled()
            or not internals.backward.fills_all_gradients()
        ):
            return None
        with self._lock, lazy.unguarded():
            this, nested = self._current_pass(self.enabled and not self.needs_wrapper_call)
            so_far = lazy.get_gradient(parameter)
            if (
                nested
                or not (
                    this.sends and self._exchange.is_due(slot) and slot in self._exchange.tied_embeddings()
                )
                or part.dtype is not parameter.dtype
                or internals.has_hooks(parameter)  # The script's own hooks must see the whole gradient.
                or (so_far is not None and (so_far.is_sparse or aliases.gradient_has_alias(so_far)))
            ):
                return None
            del so_far
            self._exchange.send_early_part(slot, part)
        return (*parts[:place], None, *parts[place + 1 :])

    def _offer(self, this: _Pass, slot: Slot, incoming: Tensor, complete: bool) -> None:
        gradient = lazy.get_gradient(slot.parameter) if slot.guard.level else slot.parameter.grad
        if gradient is None:
            return  # Frozen since the forward pass, or taken by the user's own hook.
        if not self._exchange.is_due(slot):
            raise RuntimeError(
                f"parameter {slot.name!r} got more gradient after it was sent, because reentrant "
                "checkpointing of it began in mid-run. Pass use_reentrant=False to checkpoint(), or use it "
                "from the first step."
            )
        must_wait, must_copy = slot.guard.reads_are_seen is False, False
        if not (slot.is_sharded or gradient.is_sparse or incoming.is_sparse):
            is_new = gradient.data_ptr() == incoming.data_ptr()
            if not is_new and aliases.gradient_has_alias(gradient):
                must_wait = True
            elif not self._exchange.in_bucket(slot):
                is_needed = is_new and aliases.backward_still_needs(gradient, incoming)
                must_copy = is_needed or aliases.is_borrowed(gradient)
        if must_copy and not (must_wait and self._is_reused(slot, gradient)):
            lazy.set_gradient(slot.parameter, gradient.clone())
        if must_wait:
            slot.transfer.priority = -1
            this.awaited.append(slot)
        if complete:
            self._exchange.send(slot)

    def _is_reused(self, slot: Slot, gradient: Tensor) -> bool:
        """Whether the last pass used the same memory for this gradient.

        If so, it is a buffer that some Function reuses, as a CUDA graph does, and the running pass does not
        read it through the other reference. Only a mean that is waited for can stay in it.
        """
        storage, last = gradient.untyped_storage(), self._last_storage.get(slot)
        self._last_storage[slot] = weakref.ref(storage)
        return last is not None and last() is storage

    def _current_pass(self, sends: bool) -> tuple[_Pass, bool]:
        """The pass that is running, and whether we are in one nested inside it.

        A new pass sends if sync was enabled at the last forward pass. If there has been no forward pass since
        the last backward pass, `sends` decides.
        """
        task = internals.backward.task()
        if self._pass is not None and task in self._pass.nested_tasks:
            return self._pass, self._pass.nested_tasks[task]
        nested = _inside_custom_function()
        if self._pass is not None and not nested and not self._pass.outer_hooks:
            self._abandon_failed_pass()
        if self._pass is None:
            unread = {slot for slot in self._hooks if slot.transfer.update is not None}
            self._exchange.complete_all()
            self._pass = _Pass(unread)
            self._call_at_end_of_task()
            if sends if self._enabled_at_forward is None else self._enabled_at_forward:
                self._open_round(self._pass)
        self._pass.nested_tasks[task] = nested
        return self._pass, nested

    def _open_round(self, this: _Pass) -> None:
        if this.sends or (self._fsdp and self._fsdp.is_accumulating):
            return
        with lazy.unguarded():
            trained = [slot for slot in self._hooks if slot.parameter.requires_grad]
        if trained:
            try:
                self._on_begin()
            except BaseException:
                self._pass = None
                raise
            self._exchange.begin(trained)
            this.sends = True

    def _call_at_end_of_task(self) -> None:
        def callback() -> None:
            self._on_task_end()

        if internals.in_compiled_autograd():
            # Compiled autograd never runs its callbacks, but does drop them before `backward()` returns.
            weakref.finalize(callback, self._on_compiled_task_end).atexit = False
        if self._fsdp:  # It reduces the last gradients in a callback of its own, which must come first.
            internals.backward.call_at_end(lambda: internals.backward.call_at_end(callback))
        else:
            internals.backward.call_at_end(callback)

    def _on_compiled_task_end(self) -> None:
        try:
            self._on_task_end()
        except Exception as error:  # A finalizer cannot raise.
            self.late_error = error

    def raise_late_error(self) -> None:
        if self.late_error is not None:
            raise self.late_error

    @lazy.uncompiled
    def _on_task_end(self) -> None:
        with self._lock:
            this = self._pass
            if this is None:
                return
            # A running node means that this task is nested in it. Hooks on its successors find the outer
            # task.
            if (running := internals.backward.running_node()) is not None:
                successors = [node for node, _ in running.next_functions if node is not None]
                this.outer_hooks = [node.register_prehook(self._on_outer_task) for node in successors]
                if successors:
                    return
            self._pass = self._enabled_at_forward = None
            self._exchange.read_probe.end()
            while self._leaf_hooks:
                self._leaf_hooks.pop()[1].remove()
            if this.sends:
                slots = self._exchange.slots
                # These have no guard, and get a mean even if only other workers had a gradient.
                unseen = [slot for slot in slots if slot.guard.reads_are_seen is False]
                self._exchange.finish({*this.awaited, *unseen} if self.overlap else slots)
                self._on_end()
                if this.gradients_seen == 0 and (lost := self.lost()):
                    self._exchange.finish_pending()
                    for slot in lost:
                        self._hook(slot)

    @lazy.uncompiled
    def _on_outer_task(self, _: Any) -> None:
        with self._lock:
            if (this := self._pass) is not None and this.outer_hooks:
                while this.outer_hooks:
                    this.outer_hooks.pop().remove()
                this.nested_tasks[internals.backward.task()] = _inside_custom_function()
                self._call_at_end_of_task()

    def _abandon_failed_pass(self) -> None:
        if self._pass is not None and self._pass.sends:
            raise RuntimeError(
                "an earlier backward pass failed while its gradients were being sent, so this worker is "
                "out of step with the others. Restart the job from a checkpoint."
            )
        self._pass = None


def _may_change(this: _Pass, slot: Slot) -> bool:
    """Whether a shard's gradient may not be final. FSDP reduces one for each call of its module."""
    again = slot in this.shards_seen
    this.shards_seen.add(slot)
    return again or internals.later_hooks(slot.parameter) > 1 or internals.fsdp_is_offloading(slot.record)


def _inside_custom_function() -> bool:
    """Whether an autograd Function started the running backward pass, as reentrant checkpointing does."""
    return any(frame.f_code.co_filename == _CUSTOM_FUNCTION_FILE for frame in callers())
