"""The rule of `diloco` in plain torch, for all workers in one process."""

import torch

from kvstore.distributed.fragments import cut_into_fragments

OUTER = {"lr": 0.7, "momentum": 0.6, "nesterov": True}


class PlainDiLoCo:
    """One optimizer of each of the workers' `nets`. It can be copied with them, by `copy.deepcopy`."""

    def __init__(self, nets, optimizers, trained, extra, sync_every, fragments, overlap_steps):
        """It trains the parameters named `trained`, and averages those named `extra` like the buffers."""
        self.nets, self.optimizers, self.extra = nets, optimizers, sorted(extra)
        self.sync_every, self.overlap = sync_every, overlap_steps
        self.ranks = range(len(nets))
        self.shared = {name: self.tensor(0, name).clone() for name in trained}
        self.outer = torch.optim.SGD(self.shared.values(), **OUTER)
        self.buffers = list(dict(nets[0].named_buffers()))
        cuts = cut_into_fragments(self.shared, self.buffers, fragments)
        self.fragments = [cut.names.union(self.extra[place::fragments]) for place, cut in enumerate(cuts)]
        self.samples = torch.zeros(fragments, len(nets), dtype=torch.float64)
        self.flights, self.peers = {}, []
        self.steps = self.turn = self.last_turn_step = 0
        self.resting = self.synchronized = True
        self.before_load = [{} for _ in nets]
        self.state_was_loaded = False

    def tensor(self, rank, name):
        return self.nets[rank].state_dict()[name]

    def note_load(self, rank, names):
        """Call it before the worker loads these tensors."""
        for name in {*self.shared, *self.buffers, *self.extra}.intersection(names):
            self.before_load[rank].setdefault(name, self.tensor(rank, name).clone())

    def note_loaded(self, rank):
        """What the load has left as it was is not loaded, even if the next forward pass changes it."""
        self.before_load[rank] = {name: self.before_load[rank][name] for name in self._loaded(rank, False)}

    def has_loads(self):
        return any(self._loaded(rank, self.resting) for rank in self.ranks)

    def step(self, samples):
        """A worker without samples has finished, and waits in `synchronize`."""
        if any(loads := self._take_loads(self.resting)):
            (self._adopt if self.resting else self._meet)(loads)
        self.resting = self.synchronized = self.state_was_loaded = False
        for optimizer, count in zip(self.optimizers, samples, strict=True):
            if count:
                optimizer.step()
        self.steps += 1
        self.samples += torch.tensor(samples)
        self._land([place for place, flight in self.flights.items() if flight["due"] <= self.steps])
        count = len(self.fragments)
        gap = (self.turn + 1) * self.sync_every // count - self.turn * self.sync_every // count
        if self.steps - self.last_turn_step >= gap:
            self._send(self.turn, self.overlap)
            self.turn, self.last_turn_step = (self.turn + 1) % count, self.steps
            if count == 1 and not self.overlap:
                self.synchronized = True
                for optimizer in self.optimizers:
                    for state in optimizer.state.values():
                        state.get("momentum_buffer", torch.zeros(())).zero_()

    def synchronize(self):
        self._meet(self._take_loads(self.synchronized))
        self.resting, self.synchronized, self.state_was_loaded = True, True, False

    def _loaded(self, rank, any_write):
        before = self.before_load[rank] | (self.shared if any_write else {})
        return {name for name, old in before.items() if not torch.equal(old, self.tensor(rank, name))}

    def _take_loads(self, any_write):
        loads = [self._loaded(rank, any_write) for rank in self.ranks]
        self.before_load = [{} for _ in self.ranks]
        return loads

    def _meet(self, loads):
        self._land(list(self.flights), loads)
        for place in range(len(self.fragments)):
            self._send(place, 0, loads)
        self._adopt(loads)
        for name in self.buffers + self.extra:
            self._equalize(name, self._values(name).mean(0))
        self.turn, self.last_turn_step = 0, self.steps

    def _adopt(self, loads):
        for name in set().union(*loads):
            value = self.tensor(next(rank for rank in self.ranks if name in loads[rank]), name).clone()
            self._equalize(name, value)
            if name in self.shared:
                self.shared[name].copy_(value)
                if not self.state_was_loaded:
                    self.outer.state.pop(self.shared[name], None)

    def _equalize(self, name, value):
        if not torch.equal(*self._values(name)):
            self._supersede(name)
            for rank in self.ranks:
                self.tensor(rank, name).copy_(self._rounded(name, value))

    def _send(self, place, overlap, loads=((), ())):
        self._land({place}.intersection(self.flights))
        weights, sent = (
            self.samples[place].clone(),
            {name: self._values(name) for name in self.fragments[place]},
        )
        self.samples[place] = 0
        means = {}
        if weights.any():
            means = {name: torch.tensordot(weights, one, 1) / weights.sum() for name, one in sent.items()}
        for name, shared in self.shared.items():
            is_sent = name in means and not any(name in own for own in loads)
            shared.grad = shared - means[name] if is_sent else None
        self.outer.step()
        outcomes = means | {name: self.shared[name].clone() for name in sent if name in self.shared}
        self.flights[place] = {"sent": sent, "outcomes": outcomes, "due": self.steps + overlap}
        if not overlap:
            self._land([place], loads)

    def _land(self, places, loads=((), ())):
        for flight in [self.flights.pop(place) for place in places]:
            for name, outcome in flight["outcomes"].items():
                for rank in (rank for rank in self.ranks if name not in loads[rank]):
                    tensor, sent = self.tensor(rank, name), flight["sent"][name][rank]
                    value = self._rounded(name, outcome + (tensor - sent))
                    if name in self.buffers:
                        mean, present = self._rounded(name, outcome), tensor.double()
                        value = value.clamp(min=mean.minimum(present))
                        if tensor.is_floating_point():
                            value = value.clamp(max=mean.maximum(present))
                    tensor.copy_(value)
                    self._supersede(name)

    def _supersede(self, name):
        for peer in self.peers:
            for flight in peer.flights.values():
                flight["outcomes"].pop(name, None)

    def _values(self, name):
        return torch.stack([self.tensor(rank, name).double() for rank in self.ranks])

    def _rounded(self, name, value):
        return value if self.tensor(0, name).is_floating_point() else value.round()
