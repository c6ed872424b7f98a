"""`diloco` in a fixed job, against a plain version of its rule."""

import tempfile

import pytest
import torch
from torch import nn

import kvstore
from kvstore.distributed import Communicator, block_momentum_distributed_learner, diloco
from kvstore.distributed.fragments import cut_into_fragments
from tests.distributed.helpers import CODECS, Network, Weight, all_equal, fresh
from tests.jobs import outcomes, run_job

NESTEROV = ("sgd", {"lr": 0.7, "momentum": 0.9, "nesterov": True})
every_codec = pytest.mark.parametrize("compression", CODECS, ids=lambda one: one["type"])


class Layers:
    """Weights that each step takes a tenth of the way to this worker's own targets."""

    def __init__(self, communicator, size=3, dtype=torch.float32, factory=diloco, **options):
        self.kv = communicator.kv
        self.model = nn.ParameterList(torch.zeros(size + place, dtype=dtype) for place in range(3))
        sgd = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.optimizer = factory(sgd, model=self.model, communicator=communicator, **options)

    def train(self, steps, samples=1):
        for _ in range(steps):
            for weight in self.model:
                weight.grad = weight.detach() - target(self.kv.rank, len(weight)).to(weight)
            self.optimizer.step(samples)
        return [weight.tolist() for weight in self.model]

    def finish(self):
        self.optimizer.synchronize()
        return self.train(0)


def target(rank, size):
    return torch.randn(size, generator=torch.Generator().manual_seed(size)) * (1 + 2 * rank)


def by_the_rule(size, sent_at, overlap, steps, samples):
    """Both workers' values of one fragment."""
    shared = torch.zeros(size, requires_grad=True)
    outer, own, sent = torch.optim.SGD([shared], **NESTEROV[1]), torch.zeros(2, size), {}
    for step in range(1, steps + 1):
        own -= 0.1 * (own - torch.stack([target(rank, size) for rank in range(2)]))
        if step in sent_at:
            shared.grad = samples @ (shared.detach() - own) / samples.sum()
            outer.step()
            sent[step + overlap] = own.clone()
        if step in sent:
            own = shared.detach() + (own - sent[step])
    return own


@pytest.mark.parametrize("overlap", [0, 1, 6])
def test_fragments_take_turns_and_workers_count_by_their_samples(kv, overlap):
    layers = Layers(fresh(kv), sync_every=7, fragments=3, overlap_steps=overlap, outer_optimizer=NESTEROV)
    found = layers.train(20, samples=1 + 2 * kv.rank)
    for place, first in enumerate((2, 4, 7)):
        expected = by_the_rule(3 + place, range(first, 21, 7), overlap, 20, torch.tensor([1.0, 3.0]))
        torch.testing.assert_close(torch.tensor(found[place]), expected[kv.rank])
    assert not layers.optimizer.synchronized
    assert all_equal(kv, layers.finish())
    assert layers.optimizer.synchronized
    assert layers.optimizer.total_number_of_samples_seen == 20 * 4


def test_one_fragment_without_overlap_is_the_block_learner(kv):
    blocks = Network(fresh(kv), "block momentum", block_size=32, outer_optimizer=NESTEROV)
    streamed = Network(
        fresh(kv), "diloco", sync_every=4, fragments=1, overlap_steps=0, outer_optimizer=NESTEROV
    )
    for step in range(10):
        assert streamed.train([step]) == blocks.train([step])
        assert streamed.learner.synchronized == blocks.learner.synchronized
    assert not streamed.step(10, samples=0)
    assert not blocks.step(10, samples=0)
    assert streamed.snapshot() == blocks.snapshot()


def test_a_worker_that_runs_out_of_data_holds_nobody_up(kv):
    layers = Layers(fresh(kv), sync_every=4, outer_optimizer="sgd")
    for steps in ((0, 5), (150, 3)):
        layers.train(steps[kv.rank])
        weights = layers.finish()
        assert all_equal(kv, weights)
    torch.testing.assert_close(torch.tensor(weights[0]), target(0, 3), atol=1e-3, rtol=0)
    assert layers.optimizer.total_number_of_samples_seen == 158
    assert layers.finish() == weights


def test_buffers_keep_what_has_changed_while_they_travelled(kv):
    network = Network(fresh(kv), "diloco")
    network.train(range(11))
    assert not network.step(11, samples=0)
    snapshot = network.snapshot()
    assert all_equal(kv, snapshot)
    assert snapshot["2.num_batches_tracked"] == 11


@every_codec
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_compressed_changes_keep_workers_and_servers_equal_and_reach_the_mean(kv, compression, dtype):
    options = {"sync_every": 3, "overlap_steps": 0, "compression": compression, "outer_optimizer": "sgd"}
    layers = Layers(fresh(kv), 1100, dtype, **options)
    layers.train(90)
    weights = layers.finish()
    assert all_equal(kv, weights)
    assert [layers.kv.scope("learner#1").pull(name).tolist() for name in "012"] == weights
    mean = target(0, 1100) * 2
    left = (torch.tensor(weights[0]) - mean).norm() / mean.norm()
    assert left < (0.95 if compression["type"] == "2bit" else 0.2)  # A small threshold is slow.


@pytest.mark.parametrize(
    ("factory", "options"),
    [
        (diloco, {"sync_every": 2}),
        (block_momentum_distributed_learner, {"block_size": 4, "outer_optimizer": "sgd"}),
    ],
)
def test_topk_shrinks_both_directions(kv, factory, options):
    layers = Layers(fresh(kv), 300_000, factory=factory, compression={"type": "topk", "k": 64}, **options)
    links = kv._engine.worker.transfers.links.values()
    before = [sum(link.sent_bytes for link in links), sum(link.received_bytes for link in links)]
    layers.train(4)
    assert not layers.optimizer.step(0)
    sent, received = sum(link.sent_bytes for link in links), sum(link.received_bytes for link in links)
    model_bytes = 3 * 4 * 300_000
    assert 2 * model_bytes / 125 < sent - before[0] < 3 * model_bytes / 115
    assert 2 * model_bytes / 65 < received - before[1] < 3 * model_bytes / 60


@every_codec
def test_a_resumed_run_has_the_same_bits_with_any_codec(kv, compression):
    def make():
        return Layers(fresh(kv), 5000, sync_every=4, fragments=2, overlap_steps=3, compression=compression)

    expected, first, second = make().train(17), make(), make()
    first.train(9)
    second.train(5)
    with tempfile.TemporaryDirectory() as folder:
        first.kv.save_checkpoint(folder)
        second.kv.load_checkpoint(folder)
    assert first.train(8) == expected
    assert second.train(8) == expected


def test_it_takes_a_scaler_a_closure_and_a_scheduler_as_torch_does(kv):
    weight = Weight(kv, diloco, None, 2, outer_optimizer="sgd")
    optimizer, scaler = weight.learner, torch.amp.GradScaler("cpu", init_scale=8)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for slope in (1, torch.inf if kv.rank else 1):
        optimizer.zero_grad()
        scaler.scale(weight.parameter * slope).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
    assert (weight.value, scaler.get_scale()) == [(-1.5, 8), (-1, 4)][kv.rank]

    def closure():
        optimizer.zero_grad()
        (4 * weight.parameter).backward()
        return "loss"

    assert optimizer.step(closure) == optimizer.step(closure=closure) == "loss"
    optimizer.synchronize()
    assert weight.value == -3.25


def test_weights_that_are_loaded_before_the_first_step_are_no_change(kv):
    weight = Weight(kv, diloco, None, 1, compression={"type": "1bit"})
    weight.parameter.data.fill_(100)
    assert [weight.step(0) for _ in range(3)] == [100] * 3


def test_equal_layers_are_whole_and_interleaved():
    blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)) for _ in range(6))
    model = nn.ModuleDict({"blocks": blocks})
    fragments = cut_into_fragments(dict(model.named_parameters()), dict(model.named_buffers()), 3)
    assert [{name.split(".")[1] for name in one.names} for one in fragments] == [
        set("03"),
        set("14"),
        set("25"),
    ]
    assert sorted(name for one in fragments for name in one.names) == sorted(model.state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sync_every": 0}, "sync_every must be"),
        ({"sync_every": 2, "fragments": 3}, "sync_every must be at least"),
        ({"fragments": 4}, "only 3 parameters"),
        ({"sync_every": 4, "overlap_steps": 4}, "less than sync_every"),
        ({"quorum": 1}, "needs an elastic job"),
        ({"quorum": 0.5}, "quorum"),
        ({"grace": -1}, "grace"),
        ({"compression": {"type": "topk", "k": 100}}, "32, 64, 128, 256, 512 or 1024"),
        ({"outer_optimizer": "lion"}, "unknown optimizer"),
    ],
)
def test_bad_arguments_are_named(kv, options, message):
    with pytest.raises(kvstore.Mismatch, match=message):
        Layers(fresh(kv), **options)


def test_a_state_with_other_fragments_is_refused(kv):
    state = Layers(fresh(kv), fragments=2).optimizer.state_dict()
    with pytest.raises(kvstore.Mismatch, match="saved with 2"):
        Layers(fresh(kv), fragments=3).optimizer.load_state_dict(state)


def test_a_worker_that_leaves_without_synchronizing_is_named():
    def body(kv):
        layers = Layers(Communicator(kv))
        layers.train(2)
        return layers.finish() if kv.rank == 0 else None

    assert "rank 1 left the job without synchronizing" in str(outcomes(body)[0])


def test_a_deterministic_run_resumes_under_other_servers(tmp_path):
    def make(kv):
        return Layers(Communicator(kv), 140_000, sync_every=3, compression={"type": "topk"})

    def save(kv):
        (layers := make(kv)).train(5)
        kv.save_checkpoint(tmp_path)
        return layers.train(5)

    def load(kv):
        layers = make(kv)
        kv.load_checkpoint(tmp_path)
        return layers.train(5)

    assert run_job(save, 3, 2, deterministic=True) == run_job(load, 3, 1, deterministic=True)
