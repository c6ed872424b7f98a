"""The parameters of a learner's model that its optimizer does not train, and what else trains that model.

They may be frozen, belong to another learner, or be trained by a plain optimizer. The last are averaged at
each exchange, like buffers. Any that still differ are averaged when the workers finish.
"""

import gc
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kvserver.features import Feature, require_compatible
from kvstore.distributed import inner_steps
from kvstore.distributed.load_watch import digests_of
from kvstore.store import KVStore, lowlevel
from kvstore.training.load_hooks import alive
from kvstore.training.parallel import DistributedDataParallel
from kvstore.training.shards.tensors import local
from kvstore.training.step_checks import parameter_ids


class OtherParameters:
    """All workers call its methods together."""

    def __init__(self, kv: KVStore, held: Collection[Tensor], others: Mapping[str, Tensor]) -> None:
        """`held` are the parameters that the learner trains."""
        self._kv = kv
        self._held = set(map(id, held))
        self._all = others
        self.frozen = {name: one for name, one in others.items() if not one.requires_grad}
        """The parameters that were frozen when the learner was made."""
        self.tensors = {
            name: one for name, one in others.items() if type(local(one).data) is Tensor and not one.is_sparse
        }
        self.exchanged: list[str] = []
        """The parameters that a plain optimizer trains, which are averaged at each exchange."""
        self.are_known = False
        """Whether training has begun, by when the script has made all its optimizers and wrappers."""
        self.synced_elsewhere: set[str] = set()
        """The parameters that another learner or a DDP wrapper synchronizes."""

    @property
    def own(self) -> list[str]:
        """The parameters that this learner must synchronize."""
        return [name for name in self.tensors if name not in self.synced_elsewhere]

    @property
    def trainable(self) -> dict[str, Tensor]:
        return {name: self.tensors[name] for name in self.own if name not in self.frozen}

    def broadcast(self) -> None:
        """Give all workers rank 0's values, except those that another learner already trains."""
        taken = set().union(*map(parameter_ids, inner_steps.learners.values()))
        own = {name: local(one).detach() for name, one in self._all.items() if id(one) not in taken}
        with torch.no_grad():
            for name, value in lowlevel.broadcast_state(self._kv, own).items() if self._all else ():
                local(self._all[name]).copy_(value)

    def note_training(self) -> None:
        """Find out, once, what trains each parameter. Raise if a wrapper averages the learner's gradients."""
        if self.are_known:
            return
        rank, shared, alone = self._survey()
        if rank is not None:
            gc.collect()  # The script may have dropped that wrapper.
            rank, shared, alone = self._survey()
        found = gather(self._kv, (rank, self._names(shared), self._names(alone))).values()
        ranks, synced_elsewhere, exchanged = zip(*found, strict=True)
        # DDP within each site and a learner between the sites is fine. Its ranks then repeat.
        if None not in ranks and len(set(ranks)) == len(ranks):
            require_compatible(Feature.LEARNERS, Feature.DDP)
        self.exchanged = sorted(set().union(*exchanged))
        self.synced_elsewhere = set().union(*synced_elsewhere).difference(self.exchanged)
        self.are_known = True

    def hand_over(self, parameters: Iterable[Tensor]) -> None:
        """Another learner trains these from now on."""
        self.synced_elsewhere.update(self._names(set(map(id, parameters))))
        self.exchanged = [name for name in self.exchanged if name not in self.synced_elsewhere]

    def differing(self, buffers: Mapping[str, Tensor]) -> list[str]:
        """Those of `own` and of `buffers` that are not equal on all workers."""
        own = digests_of(self.tensors, self.own) | digests_of(buffers, buffers)
        everyone = gather(self._kv, list(own.values())).values() if own else ()
        return [name for name, *found in zip(own, *everyone, strict=True) if len(set(found)) > 1]

    def note_trained(self, names: list[str]) -> None:
        """Have later exchanges include the trainable ones among `names`."""
        trained = (name for name in names if name in self.tensors and self.tensors[name].requires_grad)
        self.exchanged = sorted({*self.exchanged, *trained})

    def state_dict(self) -> dict[str, Any]:
        return {
            "exchanged": list(self.exchanged),
            "left": sorted(self.synced_elsewhere),
            "known": self.are_known,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.exchanged = [name for name in state["exchanged"] if name in self.tensors]
        self.synced_elsewhere, self.are_known = set(state["left"]), state["known"]

    def values_for_checkpoint(self) -> list[dict[str, Tensor]]:
        """The main worker's trainable values, and then those in which each worker differs."""
        common = {name: local(one).detach() for name, one in self.trainable.items()}
        # An elastic job saves only one worker's.
        if self._kv.elastic or not (names := self.differing({})):
            return [common]
        return [
            common,
            *lowlevel.gather_states(self._kv, {name: local(self.tensors[name]).detach() for name in names}),
        ]

    def load_values(self, saved: list[dict[str, Tensor]]) -> None:
        common, *workers = saved
        with torch.no_grad():
            for name, value in (common | (workers[self._kv.rank % len(workers)] if workers else {})).items():
                if name in self.tensors:
                    local(self.tensors[name]).copy_(value)

    def _names(self, ids: set[int]) -> list[str]:
        return [name for name, one in self.tensors.items() if id(one) in ids]

    def _survey(self) -> tuple[int | None, set[int], set[int]]:
        """Search this process for DDP wrappers and optimizers, and return three things.

        First comes this worker's rank in a job-wide wrapper of the learner's parameters, if there is one.
        Then come the ids of the parameters that others synchronize, and of those that are trained alone.
        """
        learners = list(inner_steps.learners.values())
        # A framework's wrapper of a learner shares its groups.
        groups = {id(learner.param_groups) for learner in learners}
        rank, wrapped, alone = None, set[int](), set[int]()
        for one in alive((Optimizer, nn.parallel.DistributedDataParallel)):
            if isinstance(one, Optimizer):
                if (own := getattr(one, "param_groups", None)) and id(own) not in groups:
                    alone |= parameter_ids(one)
            elif hasattr(one, "module"):
                wrapped |= (averaged := _averaged_by(one))
                if not averaged.isdisjoint(self._held):
                    if isinstance(one, DistributedDataParallel):
                        rank = one.kv.rank
                    elif one.process_group.size() == self._kv.num_workers:
                        rank = one.process_group.rank()
        return rank, wrapped.union(*map(parameter_ids, learners)), alone - wrapped


def gather(kv: KVStore, obj: Any) -> dict[int, Any]:
    """Gather `obj` by rank from the workers that are still in the job."""
    return {rank: one for rank, one in enumerate(kv.all_gather_object(obj)) if one is not None}


def _averaged_by(wrapper: Any) -> set[int]:
    ignored = getattr(wrapper, "parameters_to_ignore", ())
    return {id(one) for name, one in wrapper.module.named_parameters() if name not in ignored}
