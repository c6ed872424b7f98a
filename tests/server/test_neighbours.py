"""Processes of one host: shared memory between them, and the sum of their pushes."""

import os
import signal
import stat
import time
from pathlib import Path

import psutil
import pytest
import torch

import kvstore
from kvserver.transport import host_port
from kvserver.transport.rings import Rings
from kvstore.store import factory
from tests.jobs import FORK, HEARTBEAT_S, Job, eventually, run_job, successes

VALUES = 3_000_000


def exchange(kv):
    """Return the share of the payloads' bytes that went through shared memory."""
    write, written = Rings.write, []

    def counted(rings, payload, batch, copies):
        place = write(rings, payload, batch, copies)
        written.append(0 if place is None else len(payload))
        return place

    Rings.write = counted
    for step in range(4):
        total = kv.pushpull("w", torch.arange(VALUES) + step + kv.rank)
        assert torch.equal(total, 2 * (torch.arange(VALUES) + step) + 1)
    return sum(written) / (4 * 8 * VALUES)


def test_values_travel_through_memory_that_has_no_name_and_is_private():
    def body(kv):
        assert exchange(kv) > 0
        links = {path: os.readlink(path) for path in Path("/proc/self/fd").iterdir() if path.exists()}
        files = [path.stat() for path, target in links.items() if "memfd:kvserver" in target]
        return [(file.st_nlink, stat.S_IMODE(file.st_mode)) for file in files]

    assert run_job(body, servers=2) == [[(0, 0o600)] * 4] * 2


def test_without_shared_memory_the_values_travel_by_socket(monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    assert run_job(exchange, env={"KV_SHM": "0"}) == [0, 0]
    monkeypatch.setattr(os, "posix_fallocate", full)
    assert run_job(exchange) == [0, 0]


def test_what_a_full_ring_has_no_room_for_goes_with_the_header(monkeypatch):
    def every_other(rings, payload, batch, copies, write=Rings.write):
        return write(rings, payload, batch, copies) if batch % 2 else None

    monkeypatch.setattr(Rings, "write", every_other)
    assert all(0.2 < share < 0.8 for share in run_job(exchange))


def test_the_workers_of_a_host_read_a_rounds_result_from_the_same_memory():
    def body(kv):
        read, places = Rings.read, []
        kv.pushpull("w", torch.ones(50_000))
        Rings.read = lambda rings, place, size: places.append(place) or read(rings, place, size)
        assert kv.pushpull("w", torch.ones(50_000)).unique().tolist() == [3]
        return places

    first, *others = run_job(body, workers=3)
    assert len(first) == 1
    assert others == [first] * 2


def start_on_hosts(job, body, hosts, **env):
    """Workers that claim to be on other hosts than the servers, and than each other."""

    def main(host):
        factory.host_id = lambda: host
        with kvstore.create(timeout=60) as kv:
            return body(kv)

    return [job.spawn(lambda host=host: main(host), rank, **env) for rank, host in enumerate(hosts)]


@pytest.mark.parametrize(("switch", "copies"), [("", 3), ("0", 5)])
def test_a_hosts_pushes_cross_the_network_once(switch, copies):
    def traffic():
        servers = job.status()["servers"]
        return {sum(server[way] for server in servers) for way in ("sent_bytes", "received_bytes")}

    def body(kv):
        for dtype in (torch.float32, torch.bfloat16):
            mean = kv.pushpull(str(dtype), torch.full((50_000,), kv.rank, dtype=dtype), op="mean", weight=2)
            assert mean.unique().tolist() == [2]
        if kv.is_main:
            eventually(lambda: traffic() == {50_000 * 6 * copies}, "the servers report their bytes")
        kv.barrier()
        return kv.local_rank

    with Job(workers=5, servers=2) as job:
        workers = start_on_hosts(job, body, "aabcb", KV_HOST_SUM=switch)
        assert successes([worker.outcome() for worker in workers]) == [0, 1, 0, 0, 1]
        assert job.exit_codes() == [0, 0]


def test_optimizers_tables_and_checkpoints_work_with_a_hosts_sum(tmp_path):
    def body(kv):
        kv.init("w", torch.ones(50_000))
        kv.init("table", torch.ones(4, 2), sparse=True)
        kv.set_optimizer("sgd", lr=1, momentum=0.5)

        def step():
            kv.push(["w", "table"], [torch.ones(50_000), torch.eye(4, 2).to_sparse(1)])

        step()
        kv.save_checkpoint(tmp_path / "checkpoint")
        step()
        kv.load_checkpoint(tmp_path / "checkpoint")
        assert kv.pull("w").unique().tolist() == [-2]
        step()
        return kv.pull("w").unique().tolist(), kv.pull("table")[0].tolist()

    with Job(workers=3) as job:
        workers = start_on_hosts(job, body, "baa")
        assert successes([worker.outcome() for worker in workers]) == [([-6.5], [-6.5, 1])] * 3


def test_an_owners_death_is_named_and_no_worker_has_started_a_process():
    running = FORK.Event()

    def body(kv):
        kv.barrier()
        # Not rank 0, which could be killed while it holds the event's lock.
        if kv.rank == 2:
            running.set()
        while True:
            kv.pushpull("w", torch.ones(10))
            time.sleep(0.01)

    with Job(workers=3) as job:
        first, *others = start_on_hosts(job, body, "aab")
        assert running.wait(60)
        assert not psutil.Process(first.process.pid).children()
        first.kill()
        for outcome in [worker.outcome() for worker in others]:
            assert isinstance(outcome, kvstore.WorkerLost)
            assert "rank 0" in str(outcome)


def sent_in_an_exchange(kv, key="w"):
    """The sum of ones, and the share of the key that this worker has sent to the servers for it."""
    links = kv._engine.worker.transfers.links.values()
    before = sum(link.sent_bytes for link in links)
    (total,) = kv.pushpull(key, torch.ones(VALUES)).unique().tolist()
    return total, round((sum(link.sent_bytes for link in links) - before) / (4 * VALUES), 2)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "freezes"])
def test_an_elastic_jobs_workers_outlive_an_owner_and_then_share_its_part(number):
    def main():
        factory.host_id = lambda: "a"
        with kvstore.create(timeout=60, heartbeat_timeout=HEARTBEAT_S) as kv:
            seen = [sent_in_an_exchange(kv)]
            kv.next_step()
            if kv.rank == 1:
                os.kill(os.getpid(), number)
            seen.append(sent_in_an_exchange(kv)[0])
            kv.next_step()
            return [*seen, sent_in_an_exchange(kv)]

    with Job(workers=3, workers_min=2) as job:
        first, _, last = (job.spawn(main, rank) for rank in range(3))
        assert successes([first.outcome(), last.outcome()]) == [[(3, 0.33), 2, (2, 0.5)]] * 2


def test_a_scope_of_some_ranks_is_summed_by_those_of_them_on_the_host():
    def body(kv):
        seen = sent_in_an_exchange(kv.scope("some", ranks=[0, 2, 3])) if kv.rank != 1 else None
        kv.barrier()
        return seen

    with Job(workers=4) as job:
        workers = start_on_hosts(job, body, "aaab")
        assert successes([worker.outcome() for worker in workers]) == [(3, 0.5), None, (3, 0.5), (3, 1)]


def test_a_key_from_an_earlier_job_is_summed_too():
    def body(kv):
        kv.init("w", torch.zeros(VALUES))
        first = kv.pull("w")[0].item()
        seen = sent_in_an_exchange(kv)
        kv.barrier()
        return first, *seen

    with Job(workers=2, flags=["--persistent"]) as job:
        for first in (0, 2):
            workers = start_on_hosts(job, body, "aa")
            assert successes([worker.outcome() for worker in workers]) == [(first, 2, 0.5)] * 2


def test_workers_that_cannot_share_memory_say_so_and_send_their_own(monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    def body(kv):
        total = kv.pushpull("first", torch.ones(3)).tolist()
        return total, sent_in_an_exchange(kv), any("each sends its own" in line for line in lines)

    monkeypatch.setattr(os, "posix_fallocate", full)
    monkeypatch.setattr(host_port.logger, "warning", lambda text, *_: lines.append(text))
    lines = []
    with Job(workers=2) as job:
        workers = start_on_hosts(job, body, "aa")
        totals, exchanges, warned = zip(*successes([worker.outcome() for worker in workers]), strict=True)
    assert (totals, exchanges, any(warned)) == (([2] * 3,) * 2, ((2, 1),) * 2, True)
