"""Mirrors the servers' optimizer state in `optimizer.state`: fetched when read, and sent back if changed."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from kvstore.store import KVStore, LazyTensor, lowlevel
from kvstore.training import lazy
from kvstore.training.digests import differ
from kvstore.training.exchange.parameters.slot import Slot
from kvstore.training.exchange.parameters.transfer import server_update_error
from kvstore.training.lazy import aliases

States = dict[Tensor, dict[str, Any]]


class ServerState:
    def __init__(
        self, kv: KVStore, optimizer: Optimizer, slots: Callable[[], list[Slot]], on_load: Callable[[], None]
    ) -> None:
        """Any state that the optimizer already holds is sent to the servers as a change."""
        self._kv = kv
        self._optimizer = weakref.proxy(optimizer)  # As in `ServerUpdates`.
        self._slots = slots
        self._on_load = on_load
        self._shown: States | None = {}
        """A copy of what the script was given. None if it has not read the state since the last round."""
        self._loaded: States = {}
        optimizer.register_load_state_dict_pre_hook(self._set_aside)
        optimizer.register_load_state_dict_post_hook(self._take_loaded, prepend=True)

    def store_changes(self, optimizer: Optimizer) -> None:
        """Send the script's changes before a round. All workers must change the same parameters' state."""
        if self._shown is None:
            return
        state = optimizer.state
        for slot in self._slots():
            own, shown = state.pop(slot.parameter, {}), self._shown.get(slot.parameter, {})
            if own.keys() != shown.keys() or not all(_same(own[name], shown[name]) for name in own):
                self._store(slot, own)
        self._shown = None
        lazy.guard_state(optimizer, self._show)

    def stepped(self, optimizer: Optimizer) -> None:
        if aliases.whole_state_has_alias(optimizer) and self._shown is None:
            self._show()
            lazy.unguard_state(optimizer)

    def state_dict(self, optimizer: Optimizer, brief: bool) -> dict[str, Any]:
        """The optimizer's `state_dict()`. It caches nothing. `brief` leaves out the servers' state."""
        self.store_changes(optimizer)
        lazy.unguard_state(optimizer)
        try:
            optimizer.state.update({} if brief else self._fetch())
            return optimizer.state_dict()
        finally:
            optimizer.state.clear()
            lazy.guard_state(optimizer, self._show)

    def _show(self) -> None:
        states = self._fetch()
        vars(self._optimizer)["state"].update(states)
        self._shown = {
            parameter: {name: torch.as_tensor(one, device="cpu").clone() for name, one in state.items()}
            for parameter, state in states.items()
        }

    def _fetch(self) -> States:
        if any(slot.transfer.awaits_step for slot in self._slots()):
            raise server_update_error("reading or saving the optimizer's state between backward() and step()")
        states: States = {}
        for slot in self._slots():
            state = self._kv.get_optimizer_state(slot.layout.round_key)
            step = state.pop("step", None)
            state = {name: slot.layout.off_wire(tensor) for name, tensor in state.items()}
            if step is not None and not isinstance(self._optimizer, torch.optim.SGD):  # SGD counts no steps.
                state["step"] = step
            if state:
                states[slot.parameter] = state
        return states

    def _set_aside(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        """Take the state out of `saved`, or torch would round it to the parameters' precision.

        torch checks the groups only after this hook.
        """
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
        lowlevel.set_optimizer_state(self._kv, slot.layout.round_key, lambda: _for_servers(slot, given))


def _for_servers(slot: Slot, given: Mapping[str, Any]) -> dict[str, Any]:
    state = {
        name: one.read() if isinstance(one, LazyTensor) else one
        for name, one in given.items()
        if one is not None
    }
    if float(state.get("step", 1)) == 0:  # Adagrad's, before any step. The servers start the same.
        return {}
    master = state.pop("master", None)
    # Drop a float32 master copy that does not match the model: the next step would overwrite the weights.
    if master is not None and torch.equal(master.to(slot.parameter), slot.parameter):
        state["master"] = master
    return {
        name: slot.layout.on_wire(one.to_dense())
        if isinstance(one, Tensor) and one.shape == slot.parameter.shape
        else one
        for name, one in state.items()
    }


def _same(now: Any, shown: Tensor) -> bool:
    if now is None:
        return False
    now = torch.as_tensor(now)
    return (now.shape, now.dtype, now.device) == (shown.shape, shown.dtype, shown.device) and not differ(
        [now], [shown]
    )[0]
