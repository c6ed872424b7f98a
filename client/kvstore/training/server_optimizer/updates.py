"""Runs a torch optimizer on the servers: workers push gradients as usual, and get new weights back.

The weights arrive in the gradient's memory, so the backward pass never sees them. `step()` only copies them
into the parameters, through the same deferred update that otherwise runs the optimizer.
"""

import logging
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from kvserver.errors import KVStoreError
from kvserver.features import Feature, require_compatible
from kvserver.wire.update_rules import OPTIMIZERS
from kvstore.store import KVStore, lowlevel
from kvstore.torch_internals import internals
from kvstore.training import lazy
from kvstore.training.advice import advising
from kvstore.training.digests import differ
from kvstore.training.exchange.gradients import GradientExchange
from kvstore.training.exchange.parameters.slot import Slot
from kvstore.training.exchange.parameters.transfer import server_update_error
from kvstore.training.server_optimizer.state import ServerState

logger = logging.getLogger("kvstore.training")


class ServerUpdates:
    """The servers' copy of one optimizer and of its parameters. `kv` should be a scope of its own."""

    def __init__(self, kv: KVStore, optimizer: Optimizer, exchange: GradientExchange) -> None:
        """All workers construct it together."""
        self._optimizer = weakref.ref(optimizer)  # It holds the model's wrapper, which must stay deletable.
        self._kv = kv
        self._exchange = exchange
        self._members: list[list[int]] = []  # By `id`, as `param_groups` had them when last looked at.
        self._groups: list[list[Slot]] = []
        self._sent_settings: list[dict[str, Any]] = []
        self._versions: dict[Slot, int] = {}  # The version when the servers last had the same values.
        # The servers' weights, by `id` of the parameter. They stay in the memory that received them
        # until the next backward pass. A frozen parameter has none, and is stored again when it is
        # unfrozen.
        self._copies: dict[int, Tensor] = {}

        one_group = object.__new__(optimizer.__class__)
        one_group.param_groups = optimizer.param_groups[:1]
        kv.set_optimizer(one_group)
        self._setting_names = sorted(OPTIMIZERS[lowlevel.rule(kv).optimizer])
        self.state = ServerState(kv, optimizer, self._slots, self._after_load)
        self.reconcile()

    @property
    def optimizer(self) -> Optimizer:
        optimizer = self._optimizer()
        assert optimizer is not None
        return optimizer

    def begin_round(self) -> None:
        self.reconcile()
        # Their memory is needed for the gradients. Only rows come back for a sparse one.
        for slot in self._slots():
            if not slot.layout.by_rows:
                self._copies.pop(id(slot.parameter), None)

    def reconcile(self) -> None:
        """Tell the servers what the script has changed: groups, settings, weights and state."""
        if any(slot.transfer.awaits_step for slot in self._slots()):
            raise server_update_error("skipping step(), or accumulating gradients outside no_sync()")
        if (optimizer := self._optimizer()) is None:
            return
        if self._present_members() != self._members:
            self._register_groups()
        settings = self._settings()
        for number, (slots, new) in enumerate(zip(self._groups, settings, strict=True)):
            if slots and [new] != self._sent_settings[number : number + 1]:
                self._kv.set_hyperparameters([slot.layout.round_key for slot in slots], **new)
        self._sent_settings = settings
        self._exchange.complete(self._slots())
        if changed := list(dict.fromkeys(self._written() + self._changed())):
            self._store_weights(changed)
        self.state.store_changes(optimizer)

    def step(self) -> bool:
        """Install the new weights. Return whether an alias of some parameter made us wait for them."""
        if getattr(self.optimizer, "grad_scale", None) is not None:
            raise server_update_error("setting optimizer.grad_scale")
        if getattr(self.optimizer, "found_inf", False):  # A scaler leaves it to a fused optimizer to skip.
            return False
        slots = self._slots()
        stepped = [slot for slot in slots if slot.transfer.awaits_step]
        if any(lazy.get_gradient(slot.parameter) is not None for slot in slots):
            raise server_update_error(
                "a gradient that was set by hand, or left by a last backward pass in no_sync()"
            )
        if not stepped:
            return False
        if self._present_members() != self._members:
            raise server_update_error("changing parameter groups between backward() and step()")
        for old, new in zip(self._sent_settings, self._settings(), strict=True):
            if name := next((name for name in old if old[name] != new[name]), None):
                raise server_update_error(
                    f"changing {name} from {old[name]} to {new[name]} between backward() and step()"
                )
        if changed := [slot for slot in self._changed() if slot.transfer.awaits_step]:
            raise server_update_error(f"changing parameter {changed[0].name!r} between backward() and step()")
        self._exchange.send_held(stepped)
        with lazy.unguarded():
            # As after a plain step, a graph that saved the old values must refuse to run backward.
            torch.autograd.graph.increment_version([slot.parameter for slot in stepped])
            self._note_versions(stepped)
            aliased = [slot for slot in stepped if slot.transfer.call is not None and slot.guard.has_alias()]
        unseen = [slot for slot in stepped if slot.guard.reads_are_seen is False]
        self._exchange.complete(aliased + unseen)
        self._exchange.release_weights(stepped, self._install)
        self.state.stepped(self.optimizer)
        return bool(aliased) and lazy.is_safe()

    def drop_gradients(self) -> None:
        """Forget the gradients that are held for a step that will not come."""
        self._exchange.drop_held(self._slots())

    def pull_weights(self) -> None:
        """Take the servers' present weights, which on an asynchronous store include the others' steps."""
        self.reconcile()
        if slots := self._slots():
            self._exchange.complete(slots)
            self._kv.pull([slot.layout.round_key for slot in slots], _weights(slots))
            self._note_weights(slots)

    def _slots(self) -> list[Slot]:
        """This optimizer's slots, except those that a newer optimizer has taken over."""
        return [slot for slots in self._groups for slot in slots if slot.transfer.updated_in is self._kv]

    def _present_members(self) -> list[list[int]]:
        return [list(map(id, group["params"])) for group in self.optimizer.param_groups]

    def _settings(self) -> list[dict[str, Any]]:
        return [
            {name: _by_value(group[name]) for name in self._setting_names if name in group}
            for group in self.optimizer.param_groups
        ]

    def _changed(self) -> list[Slot]:
        with lazy.unguarded():
            return [
                slot for slot in self._slots() if internals.version_of(slot.parameter) != self._versions[slot]
            ]

    def _note_versions(self, slots: list[Slot]) -> None:
        with lazy.unguarded():
            self._versions.update((slot, internals.version_of(slot.parameter)) for slot in slots)

    def _register_groups(self) -> None:
        members, known = self._present_members(), {id(slot.parameter): slot for slot in self._exchange.slots}
        if any(member not in known for group in members for member in group):
            raise ValueError(
                "update_on_kvstore=True needs all of the optimizer's parameters in one wrapped model. "
                "Give the others an optimizer of their own."
            )
        groups = [[known[member] for member in group] for group in members]
        new = [slot for slots in groups for slot in slots if slot not in self._versions]
        for slots, group in zip(groups, self.optimizer.param_groups, strict=True):
            for slot in slots:
                self._check(slot, group)
        self._exchange.complete(new)
        for by_rows in (False, True):
            if slots := [slot for slot in new if slot.layout.by_rows is by_rows]:
                self._kv.init([slot.layout.round_key for slot in slots], _weights(slots), sparse=by_rows)
        self._note_weights(new)
        for slot in set(self._slots()).difference(*groups):
            slot.transfer.updated_in = None
            del self._versions[slot]
        for slot in new:
            slot.transfer.updated_in = self._kv
        self._members, self._groups, self._sent_settings = members, groups, []

    def _check(self, slot: Slot, group: dict[str, Any]) -> None:
        if not lazy.can_guard(slot.parameter) and lazy.watcher_of(slot.parameter) is None:
            raise ValueError(
                f"update_on_kvstore=True cannot watch {slot.name!r}, a {type(slot.parameter).__name__}. "
                "Use the default mode."
            )
        if slot.layout.by_rows and self._exchange.asynchronous:
            require_compatible(Feature.ASYNC, Feature.SPARSE_GRADIENTS, error=ValueError)
        if slot.layout.by_rows and group.get("momentum"):
            logger.warning(
                "on the servers, momentum moves only the rows of %r that a step touches", slot.name
            )

    def _store_weights(self, slots: list[Slot]) -> None:
        # Receive into new tensors, not into the parameters, which a running backward pass may read.
        outs = [torch.empty_like(weights) for weights in _weights(slots)]
        advice = "With update_on_kvstore=True, all workers must do that at the same step, and outside join()."
        with advising(f"This worker changed parameter {slots[0].name!r}. {advice}", KVStoreError):
            self._kv.broadcast([slot.layout.round_key for slot in slots], _weights(slots), outs)
        self._note_weights(slots)

    def _after_load(self) -> None:
        self._sent_settings = []  # A worker that joins late has been given the scope's settings too.
        self.reconcile()

    def _install(self, parameters: list[Tensor], weights: list[Tensor]) -> None:
        # Through `.data`, so that a parameter's version counts only steps and the script's own writes.
        for parameter, new in zip(parameters, weights, strict=True):
            if not new.is_sparse:
                parameter.data.copy_(new)
                self._copies[id(parameter)] = new
            else:
                for target in (parameter.data, self._copies[id(parameter)]):
                    target.index_copy_(0, new.indices()[0], new.values())

    def _note_weights(self, slots: list[Slot]) -> None:
        """Record that the servers now hold the same weights as these parameters."""
        self._note_versions(slots)
        with lazy.unguarded():
            for slot in slots:
                self._copies.pop(id(slot.parameter), None)
                if slot.parameter.requires_grad:
                    self._copies[id(slot.parameter)] = slot.parameter.data.clone()

    def _written(self) -> list[Slot]:
        """The slots whose weights differ from the servers'. A version misses writes through `.data`."""
        with lazy.in_default_modes():
            trained = [slot for slot in self._slots() if slot.parameter.requires_grad]
            known = [slot for slot in trained if id(slot.parameter) in self._copies]
            flags = differ(
                [slot.parameter for slot in known], [self._copies[id(slot.parameter)] for slot in known]
            )
        same = {slot for slot, differs in zip(known, flags, strict=True) if not differs}
        return [slot for slot in trained if slot not in same]


def _weights(slots: list[Slot]) -> list[Tensor]:
    with lazy.unguarded():  # Otherwise the read probe would take this for a read by the forward pass.
        return [slot.layout.on_wire(slot.parameter.detach()) for slot in slots]


def _by_value(setting: Any) -> Any:
    """A snapshot of `setting`, since schedulers change a tensor `lr` in place."""
    if isinstance(setting, (tuple, list)):
        return tuple(map(_by_value, setting))
    return setting.item() if isinstance(setting, Tensor) else setting
