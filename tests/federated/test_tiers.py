"""Trainers, middle aggregators and a top, each a real process."""

import functools
import sys
import time

import pytest
import torch
from torch import nn

from kvserver.launch.processes import read_address
from kvstore.federated import MiddleAggregator, TopAggregator, Trainer
from tests.federated.roles import (
    ANY_PORT,
    NEVER_S,
    Point,
    Remote,
    SteeredTop,
    await_wait,
    flat_round,
    start_middle,
    start_top,
    start_trainer,
    walked,
)
from tests.jobs import SOCKETS_ONLY, finish
from tests.proxy import Relay


class Network(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.frozen, self.first, self.tied = (
            nn.Linear(8, 8).requires_grad_(False),
            nn.Linear(8, 8),
            nn.Linear(8, 8),
        )
        self.tied.weight = self.first.weight
        self.norm = nn.BatchNorm1d(8)
        self.register_buffer("mask", torch.rand(8) < 0.5)
        self.register_buffer("serial", torch.tensor(2**60 + 1 + seed))
        self.register_buffer("rows", torch.zeros(1, dtype=torch.int32))

    def forward(self, x):
        self.rows = self.rows + len(x)
        return self.tied(self.norm(self.first(self.frozen(x))).tanh()) * self.mask


def train_on(count, model):
    data = torch.randn(count, 8, generator=torch.Generator().manual_seed(count)) + count / 20
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in data.split(5):
        optimizer.zero_grad()
        (model(batch) - batch).square().mean().backward()
        optimizer.step()
    return count


def test_stacked_tiers_with_uneven_counts_equal_flat_averaging(site):
    def start(count, address, token):
        class Learner(Trainer):
            def train(self):
                return train_on(count, self.model)

        def body(_):
            trainer = Learner(Network(seed=count), address, token=token)
            trainer.run()
            return trainer.model.state_dict()

        return Remote(site, body, KV_TOKEN="not this tier's", RANK="0", WORLD_SIZE="9")

    top = start_top(site, 2, kind=TopAggregator, model=Network(seed=0), rounds=3, token="top", encrypt=True)
    north = start_middle(site, top.address, trainers=2, token="north", upstream_token="top")
    south = start_middle(site, top.address, trainers=2, token="south", upstream_token="top")
    lab = start_middle(site, south.address, trainers=2, token="lab", upstream_token="south")
    places = {
        5: (north, "north"),
        18: (north, "north"),
        10: (south, "south"),
        47: (lab, "lab"),
        3: (lab, "lab"),
    }
    trainers = [start(count, middle.address, token) for count, (middle, token) in places.items()]

    flat = Network(seed=0)
    for _ in range(3):
        flat_round(flat, [functools.partial(train_on, count) for count in places])
    outcome = top.result()
    torch.testing.assert_close(outcome, flat.state_dict())
    assert (outcome["serial"], outcome["norm.num_batches_tracked"]) == (2**60 + 1, 21)
    for trainer in trainers:
        torch.testing.assert_close(trainer.result(), outcome, rtol=0, atol=0)
    assert [middle.result() for middle in (north, south, lab)] == [None] * 3


class HastyAtFirst(MiddleAggregator):
    """If it ever waited for trainers a second time, the test would hang."""

    def wait_for_trainers(self):
        super().wait_for_trainers()
        self.join_timeout = NEVER_S


class CountingTop(SteeredTop):
    offers = 0

    def gather(self):
        super().gather()
        if self.still_open:
            self.offers += 1
            if self.offers == 3:
                self.line.ask("still open")


def test_sites_and_trainers_come_and_go(site):
    ann, bob, cat = (8, 1), (-16, 2), (32, 4)
    port = str(site.reserve()[1])
    top = start_top(site, 2, kind=CountingTop)
    north = start_middle(site, top.address, kind=HastyAtFirst, join_timeout=0)
    south = start_middle(site, top.address, port, kind=HastyAtFirst, join_timeout=0)

    # A round in which every site is empty changes nothing, and the next is held open without spinning.
    assert top.hear() == (1, 0, 0)
    began_s = time.monotonic()
    assert top.ask() == "still open"
    assert time.monotonic() - began_s > 1

    # The empty south sends dummies, which neither delay the rounds nor move the average.
    first = start_trainer(site, north.address, *ann)
    await_wait(north.address, first.pid)
    assert top.ask() == (2, 1, 4)
    assert top.ask() == (3, 1, 6)

    # A trainer that arrives later gets the newest model, and counts in the next round.
    second = start_trainer(site, south.address, *bob, steered=True)
    await_wait(south.address, second.pid)
    top.say()
    assert second.hear() == 4
    doomed = start_trainer(site, south.address, *cat, steered=True)
    await_wait(south.address, doomed.pid)
    second.say(2)
    assert top.hear() == (4, 3, pytest.approx(value := walked(6, ann, bob)))

    # A killed trainer blocks nobody.
    top.say()
    assert (second.hear(), doomed.hear()) == (5, 5)
    doomed.kill()
    second.say(2)
    assert top.hear() == (5, 3, pytest.approx(value := walked(value, ann, bob)))

    # It can come back. Nor does a killed middle aggregator block anybody.
    third = start_trainer(site, north.address, *cat)
    await_wait(north.address, third.pid)
    top.say()
    assert second.hear() == 6
    south.kill()
    second.say(2)
    assert top.hear() == (6, 5, pytest.approx(value := walked(value, ann, cat)))

    # When that is back, its trainer finds it again.
    south = start_middle(site, top.address, port, join_timeout=NEVER_S)
    await_wait(top.address, south.pid)
    top.say()
    assert second.hear() == 7
    second.say(2)
    assert top.hear() == (7, 7, pytest.approx(last := walked(value, ann, bob, cat)))

    top.say("stop")
    assert top.result()["w"] == pytest.approx(last)
    assert (north.result(), south.result()) == (None, None)
    assert list(first.result()) == [2, 3, 4, 5, 6, 7, "last"]
    assert list(third.result()) == [6, 7, "last"]
    seen = second.result()
    assert (seen[4], seen[7], seen["last"]) == (6, pytest.approx(value), pytest.approx(last))


def test_topk_moves_few_values_a_round_and_all_of_them_in_the_end(site):
    blocks, k = 2, 256
    size = blocks * 4096
    common, *own = torch.randn(3, size, generator=torch.Generator().manual_seed(0))
    targets = {1: common + own[0] / 3, 3: common + own[1] / 3}

    def start(count):
        models = []

        class Walker(Trainer):
            def train(self):
                models.append(self.model.w.detach().clone())
                self.model.w.data.lerp_(targets[count], 0.1)
                return count

        def body(_):
            trainer = Walker(Point(size), top.address)
            trainer.run()
            return torch.stack([*models, trainer.model.w.detach()])

        return Remote(site, body)

    compression = {"type": "topk", "k": k}
    top = start_top(site, 2, kind=TopAggregator, model=Point(size), rounds=40, compression=compression)
    first, second = (trainer.result() for trainer in list(map(start, targets)))
    assert torch.equal(first, second)
    assert torch.equal(first[-1], top.result()["w"])
    assert first.diff(dim=0).count_nonzero(dim=1).max() <= blocks * 2 * k
    mean = (targets[1] + 3 * targets[3]) / 4
    assert (first[-1] - mean).norm() < 0.05 * mean.norm()


@pytest.mark.parametrize("compression", [{"type": "topk", "k": 256}, {"type": "qbit", "bits": 2}], ids=str)
def test_a_coarse_codec_converges_however_far_a_round_goes_and_a_quantized_weight_stays(site, compression):
    shares, goal = (0.3, 0.5, 0.9), torch.randn(4096, generator=torch.Generator().manual_seed(0))

    def make_model(packed):
        frozen = torch.nn.Parameter(torch.full((3,), packed, dtype=torch.uint8), requires_grad=False)
        return torch.nn.ParameterList([*(torch.zeros_like(goal) for _ in shares), frozen])

    class Walker(Trainer):
        def train(self):
            for weight, share in zip(self.model, shares, strict=False):
                weight.data.lerp_(goal, share)
            return 1

    def body(_):
        (trainer := Walker(make_model(0), top.address)).run()
        return trainer.model[-1].tolist()

    top = start_top(site, 2, kind=TopAggregator, model=make_model(7), rounds=300, compression=compression)
    assert [one.result() for one in [Remote(site, body), Remote(site, body)]] == [[7] * 3] * 2
    *weights, _ = top.result().values()
    assert max((weight - goal).square().mean() for weight in weights) < 1e-4


@pytest.mark.parametrize(
    ("compression", "up_min"),
    [(None, 1), ({"type": "1bit"}, 1 / 32)],
)
def test_one_copy_of_the_model_crosses_the_link_each_way(site, tmp_path, compression, up_min):
    size, rounds = 500_000, 4
    (data_door, advertised), (control_door, upstream) = site.reserve(), site.reserve()
    data_port, control_port = site.reserve()[1], site.reserve()[1]

    def run_top(line):
        relays, ups, downs = (Relay(data_door, data_port), Relay(control_door, control_port)), [], []

        class Metered(TopAggregator):
            def gather(self):
                # The last change has arrived, and the next cannot leave before this.
                ups.append(sum(len(relay.up.passed) for relay in relays))
                super().gather()

            def update(self):
                # The same holds here for the model.
                downs.append(sum(len(relay.down.passed) for relay in relays))
                super().update()
                assert self.sample_count == 10

        ports = {"data_port": data_port.port, "advertise": str(advertised)}
        Metered(
            Point(size), str(control_port), 1, rounds, token="top", compression=compression, **ports
        ).run()
        return ups, downs

    top = Remote(site, run_top, KV_PACK="0")
    (tmp_path / "top.token").write_text("top\n")
    flags = ["--upstream", upstream, "--upstream-token-file", tmp_path / "top.token", "--bind", ANY_PORT]
    command = sys.executable, "-m", "kvstore", "aggregate", *flags, "--trainers", 4, "--join-timeout", NEVER_S
    middle = site.start(*command, env={"KV_TOKEN": "site", **SOCKETS_ONLY})
    address = str(read_address(middle))
    trainers = [start_trainer(site, address, 16, count, size=size, token="site") for count in (1, 2, 3, 4)]

    totals = torch.tensor(top.result()) / (4 * size)
    up, down = totals.diff()
    print(f"models a round: up {up.max():.4f}, down {down.max():.4f}")
    assert up_min < up.min() <= up.max() < up_min + 0.1
    assert up_min < down.min() <= down.max() < up_min + 0.1
    assert 1 < totals[1, 0] < 1.1, "the first model comes down once"
    assert [trainer.result()["last"] for trainer in trainers] == [pytest.approx(15)] * 4
    ended = finish(middle)
    assert ended.returncode == 0, ended.stderr
    assert "kvstore aggregate: round 4: 10 samples" in ended.stderr
