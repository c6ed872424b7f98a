"""Packing between real processes: the same bits, in fewer bytes."""

import os

import pytest
import torch
from torch import nn

import kvstore
from kvserver.observe.display import status_text
from kvstore.store import factory
from tests.jobs import Job, eventually, run_job, successes
from tests.ops.cuda.devices import Cuda, StandIn
from tests.ops.cuda.test_transfers import late

SIZE = 300_000


@pytest.fixture(autouse=True)
def _a_host_for_each_worker(monkeypatch):
    monkeypatch.setattr(factory, "host_id", lambda: f"host of {os.getpid()}")


def gradient(seed):
    return torch.randn(SIZE, generator=torch.Generator().manual_seed(seed)).bfloat16().float()


def bits(tensor):
    return tensor.detach().contiguous().view(torch.uint8).numpy().tobytes()


def ratio_of(kv, call):
    kv.stats(reset=True)
    call()
    return kv.stats().packing_ratio


def with_and_without(body, workers=2, servers=1, flags=(), **env):
    """`body` returns its results and its packing ratio. Returns the largest ratio with packing."""
    found = {}
    for setting in ("always", "0"):
        with Job(workers, servers, flags=flags) as job:
            found[setting] = successes(
                [one.outcome() for one in job.start(body, {"KV_PACK": setting, **env}, deterministic=True)]
            )
    assert [results for results, _ in found["always"]] == [results for results, _ in found["0"]]
    assert {ratio for _, ratio in found["0"]} == {1}
    return max(ratio for _, ratio in found["always"])


@pytest.mark.parametrize(
    ("workers", "flags"), [(2, ()), (3, ()), (3, ["--replicas=2"]), (2, ["--no-encrypt"])], ids=str
)
def test_means_have_the_same_bits_in_under_half_the_bytes(workers, flags):
    def body(kv):
        kv.init("g", torch.zeros(SIZE))
        kv.pushpull("g", torch.zeros(SIZE))
        kv.stats(reset=True)
        means = [bits(kv.pushpull("g", gradient(10 * step + kv.rank), op="mean")) for step in range(3)]
        return means, kv.stats().packing_ratio

    assert 0.3 < with_and_without(body, workers, 2, flags) < 0.45


def test_odd_values_of_any_dtype_keep_their_bits():
    def body(kv):
        results = []
        for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int32):
            value = gradient(kv.rank)
            value[:4] = torch.tensor([-0.0, 1e-42, torch.inf, torch.nan])
            value[SIZE // 2] = 1 / 3
            value = value.to(dtype)
            results.append(bits(kv.broadcast(f"sent {dtype}", value, torch.empty_like(value))))
            assert kv.rank or results[-1] == bits(value)
            results.append(bits(kv.pushpull(f"summed {dtype}", value, weight=3)))
        return results, kv.stats().packing_ratio

    assert with_and_without(body, 3) < 0.8


@pytest.mark.parametrize(
    ("accumulated", "on_servers", "ratio_max"), [(1, False, 0.5), (3, False, 0.6), (1, True, 0.7)]
)
def test_training_under_autocast_keeps_its_bits_and_its_overlap(accumulated, on_servers, ratio_max):
    def body(kv):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256), nn.Linear(256, 256))
        model = kvstore.DistributedDataParallel(net, kv)
        optimizer = kvstore.DistributedOptimizer(torch.optim.Adam(net.parameters()), model, on_servers)
        torch.manual_seed(kv.rank)
        for _ in range(5):
            optimizer.zero_grad()
            with model.no_sync():
                for _ in range(accumulated - 1):
                    loss_of(model).backward()
            loss_of(model).backward()
            model.clip_grad_norm_(1e6)
            optimizer.step()
        weights, stats = [bits(one) for one in net.parameters()], kv.stats()
        assert stats.clip_waits <= 1
        return weights, stats.packing_ratio

    def loss_of(model):
        with torch.autocast("cpu", torch.bfloat16):
            return model(torch.randn(8, 256)).float().square().mean()

    assert with_and_without(body, 3) < ratio_max


def test_a_published_model_is_packed_both_ways():
    def body(kv):
        state = {"w": gradient(0).bfloat16(), "b": gradient(1)[:7]}
        kv.pushpull("hello", torch.ones(1))
        if kv.is_main:
            kv.publish("model", state)
        kv.barrier()
        into = {name: torch.empty_like(value) for name, value in state.items()}
        kv.fetch("model", into=into)
        assert all(bits(into[name]) == bits(value) for name, value in state.items())
        return [], kv.stats().packing_ratio

    assert with_and_without(body) < 0.8


def test_by_default_zero_halves_stay_behind_and_users_see_it():
    def body(kv):
        kv.init("g", torch.zeros(SIZE))
        kv.pushpull("g", torch.zeros(SIZE))
        assert ratio_of(kv, lambda: kv.pushpull("g", gradient(0))) <= 0.501
        assert f"packed into {kv.stats().packing_ratio:.0%} of that" in str(kv.stats())

        def status():
            found = job.status()
            return all(one["saved_bytes"] > SIZE for one in found["workers"] + found["servers"]) and found

        assert "packed" in status_text(eventually(status, "the status counts what is saved"))
        kv.barrier()

    with Job() as job:
        successes([one.outcome() for one in job.start(body)])


def test_a_server_can_turn_it_off_for_its_links(monkeypatch):
    def body(kv):
        return ratio_of(kv, lambda: [kv.pushpull("g", gradient(0)) for _ in range(3)])

    monkeypatch.setenv("KV_PACK", "0")
    assert run_job(body, env={"KV_PACK": "always"}) == [1, 1]


def test_shared_memory_is_never_packed(monkeypatch):
    def body(kv):
        return ratio_of(kv, lambda: [kv.pushpull("g", gradient(0)) for _ in range(3)])

    monkeypatch.undo()
    assert run_job(body, env={"KV_PACK": "always"}) == [1, 1]


@pytest.mark.parametrize("device", [StandIn, pytest.param(Cuda, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("setting", "flags"), [("1", ()), ("always", ["--replicas=2"]), ("0", ())], ids=str)
def test_zero_halves_stay_on_the_gpu(device, setting, flags):
    def body(kv):
        from kvstore.ops.cuda.copies import Copier

        gpu, downloads, real = device(), [], Copier.download

        def download(*args):
            downloads.append((array := real(*args)).nbytes)
            return array

        Copier.download = download
        stray = gradient(2)
        stray[-1] = 1 / 3
        for values, value_bytes in ((gradient(0), 4 if setting == "0" else 2), (stray, 4)):
            downloads.clear()
            assert bits(kv.pushpull("g", late(gpu, values)).cpu()) == bits(2 * values)
            assert sum(downloads) == value_bytes * SIZE
        with kvstore.create("local") as local:
            assert bits(local.pushpull("g", late(gpu, gradient(0))).cpu()) == bits(gradient(0))

    with Job(2, 2, flags=flags) as job:
        successes([one.outcome() for one in job.start(body, {"KV_PACK": setting})])
