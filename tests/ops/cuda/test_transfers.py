"""The order of copies among a GPU's streams. `make test-gpu` runs these on a real one."""

import numpy as np
import pytest
import torch

import kvstore
from kvserver.limits import MESSAGE_BYTES_MAX, PINNED_BYTES
from kvstore.ops.cuda import copies, pinned_memory
from kvstore.ops.cuda.queued import HostCopy
from tests.jobs import SOCKETS_ONLY, Job, Worker, eventually, outcomes, run_job, successes
from tests.ops.cuda.devices import Cuda, StandIn

DEVICES = pytest.mark.parametrize("device", [StandIn, pytest.param(Cuda, marks=pytest.mark.gpu)])
ROUTES = pytest.mark.parametrize("env", [{}, SOCKETS_ONLY], ids=["shared memory", "sockets"])


def ramp(size, dtype=torch.float32):
    return (torch.arange(size) % 61).to(dtype)


def late(gpu, values):
    """A tensor that gets these values only when the current stream comes to it."""
    tensor, source = gpu.tensor(torch.zeros_like(values)), gpu.tensor(values)
    gpu.lag()
    return tensor.copy_(source)


@DEVICES
@ROUTES
def test_a_push_sends_what_the_stream_has_yet_to_compute(device, env):
    def body(kv):
        gpu = device()
        for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.complex64):
            values = [ramp(size, dtype) for size in (1, 7, 300, 5000, 2_000_000)] + [
                torch.ones((), dtype=dtype)
            ]
            tensors = [late(gpu, one * (kv.rank + 1)) for one in values]
            kv.scope(str(dtype)).pushpull(list(range(len(values))), tensors)
            assert all(torch.equal(got.cpu(), one * 3) for got, one in zip(tensors, values, strict=True))

    run_job(body, servers=2, env=env)


@DEVICES
def test_a_pull_does_not_overwrite_what_the_stream_has_yet_to_read(device):
    def body(kv):
        gpu = device()
        kv.init("w", late(gpu, ramp(50_000)))
        out, kept = gpu.tensor(torch.ones(50_000)), gpu.tensor(torch.zeros(50_000))
        gpu.lag()
        kept.copy_(out)
        kv.pull("w", out)
        assert torch.equal(kept.cpu(), torch.ones(50_000))
        assert torch.equal(out.cpu(), ramp(50_000))

    run_job(body)


@DEVICES
def test_a_result_is_there_for_any_stream(device):
    def body(kv):
        gpu = device()
        total = kv.pushpull("w", gpu.tensor(ramp(3_000_000)))
        with torch.cuda.stream(torch.cuda.Stream()):
            assert torch.equal(total.cpu(), 2 * ramp(3_000_000))

    run_job(body)


@DEVICES
def test_a_blocking_push_keeps_the_values_that_it_was_given(device):
    def body(kv):
        gpu = device()
        kv.init("w", torch.zeros(50_000))
        kv.push("w", value := late(gpu, ramp(50_000)))
        value.fill_(7).cpu()
        assert torch.equal(kv.pull("w"), 2 * ramp(50_000))

    run_job(body)


@DEVICES
def test_strided_tensors_and_several_outs(device):
    def body(kv):
        gpu, values = device(), ramp(60_000).view(200, 300)
        assert torch.equal(kv.pushpull("w", late(gpu, values).t()).cpu(), 2 * values.t())
        outs = [late(gpu, values).t(), late(gpu, values.t().contiguous()), torch.empty(300, 200)]
        kv.pull("w", outs)
        assert all(torch.equal(out.cpu(), 2 * values.t()) for out in outs)

    run_job(body)


@DEVICES
def test_compression_gives_what_it_gives_on_the_cpu(device):
    def body(kv):
        gpu, values = device(), torch.linspace(-1, 1 + kv.rank, 700_000)
        kv.set_gradient_compression({"type": "qbit", "bits": 4})
        for _ in range(2):
            assert torch.equal(
                kv.pushpull("gpu", late(gpu, values)).cpu(), kv.pushpull("cpu", values.clone())
            )

    run_job(body)


@DEVICES
def test_a_store_of_one_process_and_its_updater(device):
    def body(_):
        gpu = device()
        with kvstore.create("local") as kv:
            assert torch.equal(kv.pushpull("plain", late(gpu, ramp(9000))).cpu(), ramp(9000))
            kv.init("w", late(gpu, ramp(9000)))
            kv.set_updater(lambda _, gradient, weight: weight.add_(gradient))
            assert torch.equal(kv.pushpull("w", late(gpu, ramp(9000))).cpu(), 2 * ramp(9000))

    run_job(body, workers=1)


@DEVICES
def test_a_newcomer_rehearses_with_the_values_on_its_gpu(device):
    def newcomer():
        gpu = device()
        with kvstore.create(timeout=60) as kv:
            kv.init("w", late(gpu, ramp(9000)))
            return torch.equal(kv.pull("w", late(gpu, torch.ones(9000))).cpu(), ramp(9000))

    def founder():
        with kvstore.create(timeout=60):
            eventually(lambda: False, "the test ends this worker")

    with Job(workers=2, workers_min=1) as job:
        founders = [job.spawn(founder, rank) for rank in (0, 1)]
        eventually(lambda: job.status()["state"] == "running", "the job starts")
        founders[1].kill()
        eventually(lambda: len(job.status()["workers"]) == 1, "a place is free")
        assert successes([job.spawn(newcomer, 1).outcome()]) == [True]


@DEVICES
def test_a_busy_stream_holds_up_neither_the_caller_nor_other_transfers(device):
    def body(kv):
        gpu = device()
        early, slow, behind = (gpu.tensor(ramp(500_000)) for _ in range(3))
        kv.pushpull(["early", "slow"], [gpu.tensor(ramp(500_000)) for _ in range(2)])
        side = torch.cuda.Stream()
        with gpu.stalled():
            handles = [kv.pushpull("slow", slow, async_op=True), kv.pull("slow", behind, 1, async_op=True)]
            with torch.cuda.stream(side):
                assert torch.equal(kv.pushpull("early", early, priority=-1).cpu(), 2 * ramp(500_000))
            assert not any(handle.is_completed() for handle in handles)
        assert all(torch.equal(handle.wait().cpu(), 2 * ramp(500_000)) for handle in handles)

    run_job(body)


@DEVICES
@ROUTES
def test_more_than_the_pinned_arena_passes_through_it_and_leaves_it_free(device, env):
    def body(kv):
        gpu, values = device(), ramp(PINNED_BYTES // 2)
        assert torch.equal(kv.pushpull("w", gpu.tensor(values)).cpu(), 2 * values)
        blocks = PINNED_BYTES // MESSAGE_BYTES_MAX
        eventually(
            lambda: len(pinned_memory._blocks()) == blocks - 1, "all blocks but the current one are back"
        )
        held = [pinned_memory.Allocator().take(MESSAGE_BYTES_MAX) for _ in range(blocks)]
        assert held[-1] is None
        assert torch.equal(kv.pushpull("w", gpu.tensor(values)).cpu(), 2 * values)

    run_job(body, env=env)


def test_the_stand_in_notices_a_missing_fence(monkeypatch):
    def body(kv):
        return kv.pushpull("w", late(StandIn(), torch.ones(3)), torch.empty(3)).tolist()

    monkeypatch.setattr("kvstore.ops.cuda.copies.fence", lambda _: None)
    assert run_job(body) == [[0, 0, 0]] * 2


def test_an_error_of_the_device_ends_the_job():
    def body(kv):
        gpu = StandIn()
        if kv.rank == 0:
            gpu.fail()
        kv.pushpull("w", gpu.tensor(torch.ones(3)))

    for error in outcomes(body):
        assert isinstance(error, kvstore.WorkerLost)
        assert "illegal memory access" in str(error)


def test_the_next_slice_is_copied_ahead_and_only_the_last_reply_is_waited_for():
    def body():
        gpu, values = StandIn(), ramp(4000)
        array = copies.GpuArray(tensor := gpu.tensor(values), np.dtype(np.float32))
        stream = array.copies.stream
        for lo in range(0, 4000, 1000):
            launched, part = stream.queued, array[lo : lo + 1000]
            array.copies.wait()
            assert part.tolist() == values[lo : lo + 1000].tolist()
            # It has waited only for a copy of the turn before, and the next one is under way.
            assert (stream.finished, stream.queued) == (max(launched, 1), min(lo // 1000 + 2, 4))
        for lo in range(0, 4000, 1000):
            array[lo : lo + 1000] = np.ones(1000, np.float32)
            array.copies.start()
        assert stream.finished == 4
        array.copies.wait()
        assert tensor.cpu().tolist() == [1] * 4000
        array[0:1000], array.copies.wait()
        array[1000:2000] = np.zeros(1000, np.float32)
        changed = array[1000:2000]
        array.copies.wait()
        assert not changed.any()

    successes([Worker(body, {}).outcome()])


def test_a_copy_to_the_host_waits_only_when_asked():
    def body():
        gpu = StandIn()
        tensors = [late(gpu, ramp(5)) for _ in range(3)]
        with gpu.stalled():
            assert not HostCopy(tensors).is_completed()
        assert [one.tolist() for one in HostCopy(tensors).wait()] == [ramp(5).tolist()] * 3

    successes([Worker(body, {}).outcome()])
