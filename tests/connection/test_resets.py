"""A connection that is reset while both ends live is made again, and nothing is lost or counted twice."""

import math
import random
import threading
import time

import numpy as np
import pytest

import kvstore
from kvserver.limits import REDIAL_S
from tests.jobs import FORK, HEARTBEAT_S, PATIENCE_S, SOCKETS_ONLY, Job, eventually, finish, successes
from tests.proxy import Door, Relay, connections, reset_own

VALUES = 100_000
STEPS = 12
# Each worker's share of a sum can be told from the other's, and from its own of any other step.
SHARES = (1, 1000)
RESETS = 12


@pytest.mark.parametrize(
    ("workers", "direction", "flag"),
    [
        ("2", "up", "--encrypt"),
        ("2", "down", "--no-encrypt"),
        ("1:2", "up", "--no-encrypt"),
        ("1:2", "down", "--encrypt"),
    ],
)
def test_a_data_connection_that_loses_bytes_in_mid_message(site, workers, direction, flag):
    (door, advertised), data = site.reserve(), site.reserve()[1]
    flags = f"--workers={workers}", f"--data-port={data.port}", f"--advertise={advertised}", flag
    server, address = site.serve("--bind=127.0.0.1:0", *flags)
    listening, was_reset = FORK.Event(), FORK.Event()

    def network():
        relay = Relay(door, data)
        lane = getattr(relay, direction)
        round_bytes = len(SHARES) * VALUES * 4
        lane.allow(random.Random(flag + direction).randrange(2 * round_bytes, 4 * round_bytes))
        listening.set()
        lane.wait_until_stalled()
        relay.reset()
        was_reset.set()
        lane.allow(math.inf)
        FORK.Event().wait()

    def work(rank):
        with kvstore.create(address=address, rank=rank, timeout=PATIENCE_S / 2) as kv:
            for step in range(1, STEPS + 1):
                total = kv.pushpull("w", np.full(VALUES, step * SHARES[rank], np.float32))
                assert set((total / step).tolist()) == {sum(SHARES)}
                kv.next_step()

    site.spawn(network)
    assert listening.wait(PATIENCE_S)
    team = [
        site.spawn(lambda rank=rank: work(rank), KV_PACK="0", **SOCKETS_ONLY) for rank in range(len(SHARES))
    ]
    successes([worker.outcome() for worker in team])
    assert was_reset.is_set()
    assert finish(server).returncode == 0


def train(kv, steps):
    """Returns the weights, and how many steps it took until `steps(count)` said to stop on all workers."""
    kv.init(["large", "small"], [np.zeros(300_000, np.float32), np.zeros(5, np.float32)])
    kv.set_optimizer("sgd", lr=0.1, momentum=0.9)
    generator, count = np.random.default_rng(kv.rank), 0
    while any(kv.all_gather_object(steps(count))):
        gradients = [generator.normal(size=size).astype(np.float32) for size in (300_000, 5)]
        weights, count = kv.pushpull(["large", "small"], gradients), count + 1
    return b"".join(one.tobytes() for one in weights), count


def test_resets_of_random_connections_leave_a_deterministic_jobs_bits():
    def disturbed(kv):
        def disturb():
            choose, done = random.Random(kv.rank), 0
            while done < RESETS:
                time.sleep(choose.uniform(0.05, 0.3))
                done += reset_own(choose.choice(connections()))

        thread = threading.Thread(target=disturb)
        thread.start()
        return train(kv, lambda _: thread.is_alive())

    def run(body, packing):
        with Job(3, servers=2) as job:
            team = job.start(body, {**SOCKETS_ONLY, "KV_PACK": packing}, deterministic=True)
            results = successes([one.outcome() for one in team])
            assert job.exit_codes() == [0, 0]
            return results

    results = run(disturbed, "always")
    assert results == run(lambda kv: train(kv, lambda count: count < results[0][1]), "0")


@pytest.mark.parametrize("env", [{}, SOCKETS_ONLY], ids=["shared memory", "sockets"])
def test_all_connections_of_a_worker_at_once(env):
    def body(kv):
        for step in range(4):
            handle = kv.pushpull("w", np.full(VALUES, step, np.float32), async_op=True)
            if kv.rank and step:
                assert sum(map(reset_own, connections())) >= 2
            assert set(handle.wait().tolist()) == {2 * step}
            kv.barrier()

    with Job(2) as job:
        successes([worker.outcome() for worker in job.start(body, env)])
        assert job.exit_codes() == [0]


@pytest.mark.parametrize(
    ("workers_min", "replicas"), [(None, 1), (1, 2)], ids=["fixed", "elastic, with replicas"]
)
def test_the_coordinators_port_resets_all_connections_for_longer_than_it_takes_to_notice_a_death(
    site, workers_min, replicas
):
    running, healed = FORK.Barrier(3), FORK.Event()

    def body(kv):
        with kvstore.connect() as client:
            kv.init("w", np.zeros(VALUES))
            running.wait(PATIENCE_S)
            while not all(kv.all_gather_object(healed.is_set())):
                assert set(kv.pushpull("w", np.ones(VALUES)).tolist()) == {2}
            assert client.keys() == ["w"]

    with Job(2, 1, workers_min, flags=["--servers=2", f"--replicas={replicas}"]) as job:
        door = Door(site, job.servers.address)
        job.servers.add(f"--join={door.address}")
        workers = job.start(body, {"KV_ADDRESS": door.address})
        running.wait(PATIENCE_S)
        with door.resetting():
            time.sleep(4 * REDIAL_S)
        healed.set()
        successes([worker.outcome() for worker in workers])
        assert job.exit_codes() == [0, 0]


def test_a_worker_that_waits_for_its_job_to_start_outlives_such_resets_too(site):
    def body():
        with kvstore.create(timeout=PATIENCE_S / 2) as kv:
            return kv.pushpull("w", np.ones(1)).item()

    with Job(2) as job:
        door = Door(site, job.servers.address)
        first = job.spawn(body, 0, KV_ADDRESS=door.address)
        eventually(lambda: job.status()["workers"], "its arrival")
        with door.resetting():
            eventually(lambda: not job.status()["workers"], "its loss")
            second = job.spawn(body, 1)
        assert successes([first.outcome(), second.outcome()]) == [2, 2]


def test_resets_that_never_cease_end_the_job_though_its_data_connections_stand(site):
    running = FORK.Barrier(2)

    def body(kv):
        kv.init("w", np.zeros(VALUES))
        running.wait(PATIENCE_S)
        while True:
            kv.barrier()

    with Job(1) as job:
        door = Door(site, job.servers.address)
        [worker] = job.start(body, {"KV_ADDRESS": door.address}, heartbeat_timeout=HEARTBEAT_S)
        running.wait(PATIENCE_S)
        with door.resetting():
            assert isinstance(worker.outcome(), kvstore.ServerLost)
            assert job.exit_codes() == [1]
