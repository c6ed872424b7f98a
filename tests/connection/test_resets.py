"""A data connection that is reset while both ends live is a loss, and never a wrong sum."""

import math
import random

import numpy as np
import pytest

import kvstore
from tests.jobs import FORK, PATIENCE_S, SOCKETS_ONLY, finish, successes
from tests.proxy import Relay

VALUES = 100_000
STEPS = 12
# Each worker's share of a sum can be told from the other's, and from its own of any other step.
SHARES = (1, 1000)


def run(site, workers, direction, seed):
    """Return the values of each round that each worker completed, its error, and the server's status."""
    (door, advertised), data = site.reserve(), site.reserve()[1]
    flags = f"--workers={workers}", f"--data-port={data.port}", f"--advertise={advertised}"
    server, address = site.serve("--bind=127.0.0.1:0", *flags)
    listening = FORK.Event()

    def network():
        relay = Relay(door, data)
        lane = getattr(relay, direction)
        round_bytes = len(SHARES) * VALUES * 4
        lane.allow(random.Random(seed).randrange(2 * round_bytes, 4 * round_bytes))
        listening.set()
        lane.wait_until_stalled()
        relay.reset()
        lane.allow(math.inf)
        FORK.Event().wait()

    def work(rank):
        seen = []
        try:
            with kvstore.create(address=address, rank=rank, timeout=PATIENCE_S / 2) as kv:
                for step in range(1, STEPS + 1):
                    total = kv.pushpull("w", np.full(VALUES, step * SHARES[rank], np.float32))
                    seen.append(set((total / step).tolist()))
                    kv.next_step()
        except kvstore.KVStoreError as error:
            return seen, error
        return seen, None

    site.spawn(network)
    assert listening.wait(PATIENCE_S)
    team = [site.spawn(lambda rank=rank: work(rank), **SOCKETS_ONLY) for rank in range(len(SHARES))]
    return successes([worker.outcome() for worker in team]), finish(server).returncode


@pytest.mark.parametrize(("direction", "seed"), [("up", 0), ("up", 1), ("down", 2)])
def test_a_fixed_job_ends_with_every_completed_sum_right(site, direction, seed):
    results, code = run(site, "2", direction, seed)

    assert code == 1
    for seen, error in results:
        assert seen
        assert seen == [{sum(SHARES)}] * len(seen)
        assert type(error) is kvstore.ServerLost
        assert "lost its connection to server 0" in str(error)


@pytest.mark.parametrize(("direction", "seed"), [("up", 3), ("down", 4)])
def test_an_elastic_job_drops_that_worker_and_counts_nothing_of_it_twice(site, direction, seed):
    results, code = run(site, "1:2", direction, seed)

    survivor = next(rank for rank, (_, error) in enumerate(results) if error is None)
    (seen, _), (lost_seen, error) = results[survivor], results[1 - survivor]
    assert (code, type(error), len(seen)) == (0, kvstore.ServerLost, STEPS)
    assert lost_seen == seen[: len(lost_seen)] == [{sum(SHARES)}] * len(lost_seen)
    assert seen[len(lost_seen)] <= {sum(SHARES), SHARES[survivor]}
    assert seen[len(lost_seen) + 1 :] == [{SHARES[survivor]}] * (STEPS - len(lost_seen) - 1)
