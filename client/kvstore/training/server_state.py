"""`optimizer.state` while the servers hold it: fetched when the script looks, and stored if changed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from kvstore.training import aliases, lazy
from kvstore.training.digests import differ
from kvstore.training.slot import Slot, too_late

if TYPE_CHECKING:
    from kvstore import KVStore

States = dict[Tensor, dict[str, Any]]


class ServerState:
    def __init__(
        self, kv: KVStore, optimizer: Optimizer, slots: Callable[[], list[Slot]], on_load: Callable[[], None]
    ) -> None:
        """What the optimizer holds now counts as a change."""
        self._kv = kv
        self._optimizer = optimizer
        self._slots = slots
        self._on_load = on_load
        self._shown: States | None = {}
        """A copy of what the script was given. None while it has not looked since the last round."""
        self._loaded: States = {}
        # Hooks on the inner optimizer, so that the script may load through either.
        optimizer.register_load_state_dict_pre_hook(self._set_aside)
        optimizer.register_load_state_dict_post_hook(self._take_loaded, prepend=True)

    def store_changes(self) -> None:
        """Before a round. If there are any, all workers must have changed the same parameters' state."""
        if self._shown is None:
            return
        state = self._optimizer.state
        for slot in self._slots():
            own, shown = state.pop(slot.parameter, {}), self._shown.get(slot.parameter, {})
            if own.keys() != shown.keys() or not all(_same(own[name], shown[name]) for name in own):
                self._store(slot, own)
        self._shown = None
        lazy.guard_state(self._optimizer, self._show)

    def stepped(self) -> None:
        if aliases.all_state_is_kept(self._optimizer) and self._shown is None:
            self._show()
            lazy.unguard_state(self._optimizer)

    def state_dict_of_groups(self) -> dict[str, Any]:
        """The optimizer's `state_dict()`, with the state left on the servers."""
        self.store_changes()
        lazy.unguard_state(self._optimizer)
        try:
            return self._optimizer.state_dict()
        finally:
            lazy.guard_state(self._optimizer, self._show)

    def _show(self) -> None:
        if any(slot.awaits_step for slot in self._slots()):
            raise too_late("reading or saving the optimizer's state between backward() and step()")
        shown: States = {}
        for slot in self._slots():
            state = self._kv.get_optimizer_state(slot.round_key)
            step = state.pop("step", None)
            state = {name: slot.off_wire(tensor) for name, tensor in state.items()}
            if step is not None and not isinstance(self._optimizer, torch.optim.SGD):  # SGD counts no steps.
                state["step"] = step
            if state:
                vars(self._optimizer)["state"][slot.parameter] = state
                shown[slot.parameter] = {name: torch.as_tensor(one).clone() for name, one in state.items()}
        self._shown = shown

    def _set_aside(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        """torch would round the state to the parameters' precision. It checks the groups after this."""
        numbers = [number for group in saved["param_groups"] for number in group["params"]]
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._loaded = {p: saved["state"].get(n, {}) for n, p in zip(numbers, parameters, strict=False)}
        lazy.unguard_state(optimizer)
        self._shown = self._shown or {}
        return {**saved, "state": {}}

    def _take_loaded(self, _: Optimizer) -> None:
        self._shown = {}
        self._on_load()
        loaded, self._loaded = self._loaded, {}
        for slot in self._slots():
            self._store(slot, loaded.get(slot.parameter, {}))

    def _store(self, slot: Slot, given: Mapping[str, Any]) -> None:
        state = {name: value for name, value in given.items() if value is not None}
        if float(state.get("step", 1)) == 0:  # Adagrad's, before any step. The servers start the same.
            state = {}
        master = state.pop("master", None)
        # A float32 copy of other weights than the model's would undo them at the next step.
        if master is not None and torch.equal(master.to(slot.parameter), slot.parameter):
            state["master"] = master
        for name, value in state.items():
            if isinstance(value, Tensor) and value.shape == slot.parameter.shape:
                state[name] = slot.on_wire(value.to_dense())
        self._kv.set_optimizer_state(slot.round_key, state)


def _same(now: Any, shown: Tensor) -> bool:
    if now is None:
        return False
    now = torch.as_tensor(now)
    return (now.shape, now.dtype, now.device) == (shown.shape, shown.dtype, shown.device) and not differ(
        [now], [shown]
    )[0]
