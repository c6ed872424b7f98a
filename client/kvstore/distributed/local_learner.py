"""The base class of the learners whose workers train alone, and merge their models now and then.

A change in a worker's weights since the last merge counts as training, and goes through the codec and the
servers' optimizer. Weights that the script has loaded skip both, and replace the servers' model instead.
"""

import abc
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kvstore.distributed.learner import DistributedLearner, LearnerArguments, StateDict, fill, values
from kvstore.distributed.load_watch import Load, LoadWatch
from kvstore.store import lowlevel
from kvstore.training.averaging.models import SharedModel
from kvstore.training.model_structure import gather_lists
from kvstore.training.shards.states import local_optimizer_state, shard_loaded_state
from kvstore.training.shards.tensors import Shards

Loads = Mapping[str, tuple[int, bool]]


class LocalLearner(DistributedLearner):
    _holds_integers = False

    def __init__(
        self,
        arguments: LearnerArguments,
        settings: Mapping[str, Any],
        compression: Mapping[str, Any] | None,
        op: str = "mean",
    ) -> None:
        super().__init__(arguments, settings)
        others = self._others.tensors
        self._shared = SharedModel(
            self._kv.scope(self._label), self._parameters, self._buffers, others, op=op
        )
        self._shared.kv.set_gradient_compression(compression)
        self._shared.compress_replies()
        tensors = ChainMap(self._parameters, self._buffers, others)  # type: ignore[arg-type]
        self._tensors = Shards(tensors)
        self._watch = LoadWatch(tensors, arguments.model)
        self._loads: dict[str, Load] = {}
        """The tensors that this worker has loaded, and has not yet announced to the others."""
        self._loaded: dict[str, Tensor] = {}
        """Copies of those values, unless they are frozen."""
        self._is_idle = True
        """Whether no step has been taken since the learner was made, or the workers finished together."""

    @abc.abstractmethod
    def _worker_state(self) -> StateDict:
        """The subclass's part of the state in which workers differ."""

    @abc.abstractmethod
    def _load_worker_state(self, own: StateDict) -> None: ...

    def _notice_loads(self, *, any_write: bool) -> None:
        """With `any_write`, every changed weight counts as a load. Pass it if no step can have run."""
        for name, load in self._watch.take(self._shared.moved() if any_write else ()).items():
            if name in self._others.synced_elsewhere:
                continue
            self._loads[name] = load
            if name not in self._others.frozen:
                self._loaded[name] = self._tensors[name].detach().clone()

    def _announced_loads(self) -> Loads:
        return {name: (load.digest, load.with_state) for name, load in self._loads.items()}

    def _gather_loads(self) -> dict[int, Loads]:
        """All workers' loads, by rank."""
        loaders = [rank for rank, has_loads in self._gather(bool(self._loads)).items() if has_loads]
        return self._loads_of(loaders)

    def _loads_of(self, loaders: list[int]) -> dict[int, Loads]:
        lists = gather_lists(self._scratch, list(self._announced_loads().items())) if loaders else []
        return {rank: dict(lists[rank]) for rank in loaders}

    def _apply_loads(self, everyone: Mapping[int, Loads]) -> None:
        """Broadcast each loaded tensor from the lowest rank that has loaded it. All workers call it."""
        free = {*self._parameters, *self._buffers, *self._others.own} if everyone else set()
        for source, loads in everyone.items():
            names = sorted(free.intersection(loads))
            free.difference_update(names)
            if trained := [name for name in names if name in self._parameters]:
                self._shared.restart(trained, source, self._loaded)
            for name in trained if self._samples_seen else ():
                if not loads[name][1]:  # The momentum is that of the weights that were replaced.
                    self._shared.kv.set_optimizer_state(name, {})
            all_loaded = len(everyone) == self._kv.num_workers
            unequal = [
                name
                for name in names
                if name not in self._parameters
                and not (all_loaded and all(one.get(name) == loads[name] for one in everyone.values()))
            ]
            self._average(unequal, weight=int(self._kv.rank == source))
        self._loads, self._loaded = {}, {}

    def _take_main_model(self) -> None:
        self._shared.broadcast()
        self._watch.take()

    def _progress(self) -> StateDict:
        return {**super()._progress(), "resting": self._is_idle}

    def _own_state(self) -> StateDict:
        return {**self._whole_worker_state(with_weights=False), **self._shared.state_dict()}

    def _whole_worker_state(self, *, with_weights: bool) -> StateDict:
        has_writes = self._is_idle and bool(self._shared.moved())
        return {
            **self._worker_state(),
            "watch": self._watch.state_dict(with_weights=with_weights, has_writes=has_writes),
            "loads": self._announced_loads(),
            "loaded": dict(self._loaded),
            "overshoot": self._shared.overshoot.state_dict(),
        }

    def _state_for_checkpoint(self, brief: bool) -> StateDict:
        own = {
            **self._whole_worker_state(with_weights=True),
            "optimizer": local_optimizer_state(self.optimizer),
            "parameters": values(self._parameters) if self._shared.moved() else None,
            "buffers": values(self._buffers),
        }
        return {
            "distributed": {**self._progress(), "start": values(self._shared.start)},
            # In an elastic job ranks change, so save one worker's state. A joining worker gets it too.
            "workers": [own] if self._kv.elastic else lowlevel.gather_states(self._scratch, own),
            "frozen": values(self._others.frozen),
            "others": self._others.values_for_checkpoint(),
        }

    def _own_part(self, state: StateDict) -> StateDict:
        """This worker's part of a checkpoint or a `state_dict()`."""
        workers = state.get("workers", [state["distributed"]])
        own: StateDict = workers[self._kv.rank % len(workers)]
        return own

    @torch.no_grad()
    def _load(self, state: StateDict) -> None:
        own, common = self._own_part(state), state["distributed"]
        if "workers" in state:
            fill(self._shared.start, common["start"])
            self.optimizer.load_state_dict(own["optimizer"])
            shard_loaded_state(self.optimizer)
            fill(self._parameters, own["parameters"] or common["start"])
            fill(self._buffers, own["buffers"])
            fill(self._others.frozen, state["frozen"])
            self._others.load_values(state.get("others", [{}]))
        else:
            self.optimizer.load_state_dict({key: state[key] for key in state.keys() - {"distributed"}})
            self._shared.load_state_dict(own)
        self._watch.load_state_dict(own.get("watch", {}))
        self._loads = {name: Load(*load) for name, load in own.get("loads", {}).items()}
        self._loaded = dict(own.get("loaded", {}))
        self._shared.overshoot.load_state_dict(own.get("overshoot", {}))
        self._is_idle = common.get("resting", False)
        self._load_worker_state(own)
