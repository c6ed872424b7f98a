"""Seeded random scripts under `diloco` give the numbers of its rule. `make scripts` runs more.

No plain model has a codec's bits. So a script with one must give those of the same script without its
detours: saves, whatever it has rolled back, and weights that it has swapped for an evaluation.
"""

import contextlib
import copy
import gc
import os
import random
import tempfile

import pytest
import torch
from torch import nn

from kvstore.distributed import diloco
from tests.distributed.helpers import CODECS, fresh, through_a_file
from tests.distributed.plain_diloco import PlainDiLoCo

SEEDS = int(os.environ.get("SCRIPT_SEEDS", "18"))
SEEDS_PER_TEST = 6
RANKS = (0, 1)
OPTIMIZERS = [
    lambda parameters: torch.optim.SGD(parameters, lr=0.05, momentum=0.5),
    lambda parameters: torch.optim.AdamW(parameters, lr=0.01, eps=1e-3),
    lambda parameters: torch.optim.AdamW(parameters, lr=0.01, eps=1e-3, fused=True),
]
WAYS_TO_STEP = ["count", "count", "none", "closure", "inner", "scaler", "unscaled inner"]


def make_net(seed, odd_layout, dtype):
    torch.manual_seed(seed)
    body = nn.Sequential(nn.Conv2d(2, 4, 2), nn.BatchNorm2d(4, momentum=0.3), nn.Tanh(), nn.Flatten())
    head = nn.Sequential(nn.Linear(16, 9), nn.Tanh(), nn.Linear(9, 9).requires_grad_(False), nn.Linear(9, 2))
    net = nn.Sequential(body, head).to(dtype)
    body[1].running_var.uniform_(1, 2)
    if odd_layout:
        body.to(memory_format=torch.channels_last)
        head[0].weight.data = head[0].weight.data.T.contiguous().T
    return net


def all_values(net):
    return torch.cat([tensor.flatten() for tensor in net.state_dict().values()])


class Script:
    """The settings and the actions of one seed. An action is a method of `Run`, with its arguments."""

    def __init__(self, seed):
        choose = self.choose = random.Random(seed)
        self.seed, self.odd_layout = seed, choose.random() < 0.6
        self.compression = choose.choice(CODECS) if seed % 3 == 2 else None
        self.dtype = torch.float32 if self.compression else torch.float64
        self.make_optimizer = choose.choice(OPTIMIZERS)
        # What trains the body and the head: one learner, or each its own, or a plain optimizer the head.
        self.parts = choose.choice([[""], [""], ["0", "1"], ["0"]])
        self.registers_model = choose.random() < 0.3
        self.settings = [self._settings() for _ in self.parts]
        self.actions, self.straight = [], []
        saved = None
        for number in range(choose.randint(12, 30)):
            kind = choose.choices(
                ["step", "synchronize", "load", "clamp", "uneven", "swap", "save", "roll_back"],
                [12, 1.5, 2, 1, 1, 1, 2, 2],
            )[0]
            if kind == "save":
                self.actions.append(("save", choose.choice(["checkpoint", "state_dict"])))
                saved = list(self.straight)
            elif kind == "swap":
                self.actions.append(("swap", choose.choice([[0], [1], RANKS])))
            elif kind == "roll_back" and saved is not None:
                self.actions.append(("roll_back", choose.random() < 0.5, choose.random() < 0.5))
                self.straight = list(saved)
                # Weights that are loaded right after a learner's state keep its momentum.
                self._add("step" if self.compression else "nothing", number)
            else:
                self._add(kind, number)
        self._add("synchronize", 0)

    def _settings(self):
        every = self.choose.randint(1, 6)
        fragments, overlap = self.choose.randint(1, min(every, 3)), self.choose.randrange(every)
        return {"sync_every": every, "fragments": fragments, "overlap_steps": overlap}

    def _add(self, kind, number):
        choose, new = self.choose, []
        is_resting = not self.straight or self.straight[-1][0] == "synchronize"
        if kind in ("step", "uneven"):
            way = choose.choice(WAYS_TO_STEP)
            # Terms of unequal weight round by the order in which they arrive.
            counts = [choose.randint(1, 4) if way == "count" and not self.compression else 1 for _ in RANKS]
            new.append(("step", number, way, counts))
        if kind == "uneven" and len(self.parts) == 1 and not self.compression:
            counts = choose.choice([[0, 2], [1, 0]])
            new += [("step", 100 + more, "count", counts) for more in range(choose.randint(1, 8))]
        if kind in ("synchronize", "uneven"):
            new.append(("synchronize",))
        if kind == "load":
            ranks = choose.choice([[0], [1], RANKS] if is_resting else [RANKS])
            seeds = {rank: 1000 + 2 * number + choose.choice([0, 0, rank]) for rank in ranks}
            new.append(
                ("load", choose.choice(["", "", "0", "1.0"]), seeds, is_resting and choose.random() < 0.3)
            )
        if kind == "clamp":
            new.append(("clamp",))
        self.actions += new
        self.straight += new


class Run:
    """What the workers in `ranks` do to their models. A subclass has what they do to their learners."""

    def __init__(self, script, ranks):
        self.script, self.ranks = script, ranks

    def play(self, actions):
        """Return the models after each action."""
        seen = []
        for name, *arguments in actions:
            getattr(self, name)(*arguments)
            seen.append({rank: all_values(net) for rank, net in self.nets.items()})
        return seen

    def build(self, seed):
        script = self.script
        self.nets = {rank: make_net(seed(rank), script.odd_layout, script.dtype) for rank in self.ranks}
        self.inner = {
            rank: [script.make_optimizer(self.trained(net, part).values()) for part in script.parts]
            for rank, net in self.nets.items()
        }
        self.plain = {
            rank: script.make_optimizer(self.trained(net, "1").values())
            for rank, net in self.nets.items()
            if script.parts == ["0"]
        }

    @staticmethod
    def trained(net, part):
        return {
            name: one for name, one in net.named_parameters() if name.startswith(part) and one.requires_grad
        }

    def loss(self, rank, number):
        generator = torch.Generator().manual_seed(2 * number + rank)
        inputs = torch.randn(4, 2, 3, 3, generator=generator, dtype=self.script.dtype)
        self.nets[rank].zero_grad()
        spike = 20 if number % 7 == rank else 1
        return (self.nets[rank](inputs * spike) - rank).square().mean()

    def load(self, part, seeds, by_hand):
        for rank in set(seeds).intersection(self.ranks):
            module = self.nets[rank].get_submodule(part)
            new = make_net(seeds[rank], False, self.script.dtype).get_submodule(part).state_dict()
            trained = {name for name, one in module.named_parameters() if one.requires_grad}
            new = {
                name: one
                for name, one in new.items()
                if name in trained or not name.endswith(("2.weight", "2.bias"))
            }
            if by_hand:
                for name in trained:
                    module.get_parameter(name).data.copy_(new[name])
            else:
                with self.loading(rank, [f"{part}.{name}".lstrip(".") for name in new]):
                    module.load_state_dict(new, strict=False)

    def loading(self, rank, names):
        return contextlib.nullcontext()

    def clamp(self):
        for net in self.nets.values():
            net[0][0].weight.data.clamp_(-0.3, 0.3)


class PlainRun(Run):
    def __init__(self, script):
        super().__init__(script, RANKS)
        self.build(lambda rank: script.seed)
        nets, extra = list(self.nets.values()), self.trained(self.nets[0], "1") if self.plain else ()
        self.learners = [
            PlainDiLoCo(
                nets,
                [self.inner[rank][place] for rank in RANKS],
                self.trained(nets[0], part),
                extra,
                **settings,
            )
            for place, (part, settings) in enumerate(zip(script.parts, script.settings, strict=True))
        ]
        for learner in self.learners:
            learner.peers = [other for other in self.learners if other is not learner]

    def step(self, number, way, counts):
        for rank in RANKS:
            if counts[rank]:
                self.loss(rank, number).backward()
        for learner in self.learners:
            learner.step(counts)
        for rank, optimizer in self.plain.items():
            if counts[rank]:
                optimizer.step()

    def synchronize(self):
        for learner in self.learners:
            learner.synchronize()

    @contextlib.contextmanager
    def loading(self, rank, names):
        for learner in self.learners:
            learner.note_load(rank, names)
        yield
        for learner in self.learners:
            learner.note_loaded(rank)

    def swap(self, ranks):
        pass

    def save(self, how):
        self.saved = copy.deepcopy((self.nets, self.inner, self.plain, self.learners))
        for learner in self.saved[-1]:
            learner.state_was_loaded |= how == "state_dict" and not learner.has_loads()

    def roll_back(self, anew, learners_first):
        self.nets, self.inner, self.plain, self.learners = copy.deepcopy(self.saved)


class RealRun(Run):
    def __init__(self, script, kv, folder):
        super().__init__(script, [kv.rank])
        self.job, self.rank, self.folder = kv, kv.rank, folder
        self.start(script.seed)

    def start(self, seed):
        script, communicator = self.script, fresh(self.job)
        self.build(lambda rank: seed + 5000 * rank)
        self.kv, self.net = communicator.kv, self.nets[self.rank]
        self.learners = [
            diloco(inner, self.net, **settings, compression=script.compression, communicator=communicator)
            for inner, settings in zip(self.inner[self.rank], script.settings, strict=True)
        ]
        for optimizer in self.plain.values():
            self.kv.register_state("plain", optimizer)
        if script.registers_model:
            self.kv.register_state("model", self.net)

    def step(self, number, way, counts):
        if not counts[self.rank]:
            return
        scaler = torch.amp.GradScaler("cpu", 8, enabled=way in ("scaler", "unscaled inner"))
        scaler.scale(self.loss(self.rank, number)).backward()
        for learner in self.learners:
            if way == "unscaled inner":
                scaler.unscale_(learner.optimizer)
            arguments = {"count": [counts[self.rank]], "none": [None], "closure": [lambda: 0]}.get(way, [])
            scaler.step(learner.optimizer if way == "inner" else learner, *arguments)
        for optimizer in self.plain.values():
            scaler.step(optimizer)

    def synchronize(self):
        for learner in self.learners:
            learner.synchronize()

    def swap(self, ranks):
        if self.rank in ranks:
            own = copy.deepcopy(self.net.state_dict())
            self.net.load_state_dict(make_net(7, False, self.script.dtype).state_dict())
            self.net.load_state_dict(own)

    def stateful(self):
        return [self.net, *self.plain.values(), *self.learners]

    def save(self, how):
        self.saved = None if how == "checkpoint" else [one.state_dict() for one in self.stateful()]
        self.saved = through_a_file(self.saved)
        if how == "checkpoint":
            self.kv.save_checkpoint(self.folder)

    def roll_back(self, anew, learners_first):
        if anew:
            self.start(self.script.seed + 1)
        if self.saved is None:
            self.kv.load_checkpoint(self.folder)
            return
        pairs = list(zip(self.stateful(), through_a_file(self.saved), strict=True))
        for one, state in reversed(pairs) if learners_first else pairs:
            one.load_state_dict(state)


def check(kv, seed, folder):
    script = Script(seed)
    story = f"seed {seed}, {script.parts}, {script.settings}, {script.compression}"
    found = RealRun(script, kv, folder).play(script.actions)
    if script.compression:
        expected = RealRun(script, kv, folder).play(script.straight)
        assert torch.equal(found[-1][kv.rank], expected[-1][kv.rank]), f"{story}: {script.actions}"
        return
    for done, (own, both) in enumerate(zip(found, PlainRun(script).play(script.actions), strict=True), 1):
        name, *arguments = script.actions[done - 1]
        if name != "step" or all(arguments[-1]):  # A worker that has finished merges later.
            differing = (~torch.isclose(own[kv.rank], both[kv.rank], 1e-7, 1e-7)).nonzero().flatten()
            assert not len(differing), f"{story}: {script.actions[:done]}: values {differing.tolist()} differ"


@pytest.mark.parametrize("first", range(0, SEEDS, SEEDS_PER_TEST))
def test_a_random_script_gives_the_numbers_of_the_rule(kv, first):
    gc.freeze()  # Each new learner searches the process's objects, which would take most of the time.
    try:
        for seed in range(first, first + SEEDS_PER_TEST):
            with tempfile.TemporaryDirectory() as folder:  # Only the main worker's is used.
                check(kv, seed, folder)
    finally:
        gc.unfreeze()
