"""The base class of the learners whose workers train alone, and merge their models now and then.

What a worker's weights have moved since the last merge counts as training, and goes through the codec and the
servers' optimizer. Weights that the script has loaded must not. They become the servers' model instead.
"""

from __future__ import annotations

import abc
import itertools
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kvstore.distributed.communicator import Communicator
from kvstore.distributed.learner import DistributedLearner, StateDict, fill, values
from kvstore.distributed.load_watch import Load, LoadWatch
from kvstore.store import lowlevel
from kvstore.training.averaging.models import SharedModel

Loads = Mapping[str, tuple[int, bool]]

_LOADS_PER_MESSAGE = 100  # Object calls carry only small data.


class LocalLearner(DistributedLearner):
    _holds_integers = False

    def __init__(
        self,
        learner: Optimizer,
        distributed_after: int,
        communicator: Communicator | None,
        model: nn.Module | None,
        settings: Mapping[str, Any],
        compression: Mapping[str, Any] | None,
        op: str = "mean",
    ) -> None:
        super().__init__(learner, distributed_after, communicator, model, settings)
        others = self._others.tensors
        self._shared = SharedModel(
            self._kv.scope(self._label), self._parameters, self._buffers, others, op=op
        )
        self._shared.kv.set_gradient_compression(compression)
        self._shared.compress_replies()
        self._tensors = ChainMap(self._parameters, self._shared.averaged)  # type: ignore[arg-type]
        self._watch = LoadWatch(self._tensors, model)
        self._loads: dict[str, Load] = {}
        """What this worker has loaded, and the others have yet to hear of."""
        self._loaded: dict[str, Tensor] = {}
        """Copies of those values, unless they are frozen."""
        self._resting = True
        """Whether no step has been taken since the learner was made, or the workers finished together."""

    @abc.abstractmethod
    def _worker_state(self) -> StateDict:
        """The subclass's part of the state in which workers differ."""

    @abc.abstractmethod
    def _load_worker_state(self, own: StateDict) -> None: ...

    def _notice_loads(self, *, any_write: bool) -> None:
        """Pass `any_write` where no step can have moved a weight, so that whatever has is a load."""
        for name, load in self._watch.take(self._shared.moved() if any_write else ()).items():
            if name in self._others.left:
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
        own, everyone = list(self._announced_loads().items()), {rank: dict[str, Any]() for rank in loaders}
        for start in itertools.count(0, _LOADS_PER_MESSAGE) if loaders else ():
            pages = self._gather(own[start : start + _LOADS_PER_MESSAGE])
            for rank in everyone:
                everyone[rank].update(pages.get(rank, ()))
            if all(len(page) < _LOADS_PER_MESSAGE for page in pages.values()):
                break
        return dict(everyone)

    def _adopt(self, everyone: Mapping[int, Loads]) -> None:
        """Give all workers each loaded tensor, as the lowest rank that has loaded it did. All call it."""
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
        return {**super()._progress(), "resting": self._resting}

    def _own_state(self) -> StateDict:
        return {**self._whole_worker_state(with_weights=False), **self._shared.state_dict()}

    def _whole_worker_state(self, *, with_weights: bool) -> StateDict:
        has_writes = self._resting and bool(self._shared.moved())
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
            "optimizer": self.optimizer.state_dict(),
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
        self._resting = common.get("resting", False)
        self._load_worker_state(own)
