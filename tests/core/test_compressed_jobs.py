"""Compressed sums in the simulator, against a model that knows nothing of slices, servers or order."""

import random

import numpy as np
import pytest

from kvserver.core.error_feedback import Encoder, Residuals
from kvserver.core.worker.operations import Operation
from kvserver.wire.codecs import CODECS, Coding, Threshold
from kvserver.wire.compression import Compression
from kvserver.wire.data import Op
from kvserver.wire.update_rules import Rule
from tests.core.scripts import barrier, init, submit
from tests.core.simulator import Simulator

SIZES = (3, 1500, 200, 4097, 300_001)
STEPS, DROP_STEP = 4, 2


def gradient(step, rank, size):
    """Some workers have none. Quarters add up exactly, in any order."""
    if (step + rank + size) % 4 == 0 and step != DROP_STEP:
        return None
    return np.random.default_rng([step, rank, size]).integers(-4, 5, size).astype(np.float32) / 4


def expected_sums(compression, hosts, size):
    """Each of `hosts` is some ranks whose sum is encoded as one. Two terms add up alike in any order."""
    residuals, stored = np.zeros((len(hosts) + 1, size), np.float32), None

    def lossy(terms, weight, residual, compression=compression):
        encoder = Encoder.of_sum(compression, weight, residual)
        if weight == 1:
            encoder = encoder._replace(threshold=Threshold(compression.threshold, compression.threshold))
        return CODECS[compression.coding].decode(encoder.encode(sum(terms)), size)

    for step in range(STEPS):
        residuals *= step != DROP_STEP
        sent = [
            lossy(terms, len(ranks), residual)
            for ranks, residual in zip(hosts, residuals, strict=False)
            if (terms := [one for rank in ranks if (one := gradient(step, rank, size)) is not None])
        ]
        stored = lossy(sent, sum(map(len, hosts)), residuals[-1], compression.for_results())
        yield stored


@pytest.mark.parametrize("seed", range(9))
def test_every_worker_gets_the_models_bytes_in_any_interleaving(seed):
    coding = list(CODECS)[seed % len(CODECS)]
    compression = Compression(coding, 0.5 * (coding is Coding.THRESHOLD))
    hosts = ["ab", "aab", "aabb"][seed % 3]
    ranks = [[rank for rank, host in enumerate(hosts) if host == name] for name in "ab"]
    expected = [list(expected_sums(compression, ranks, size)) for size in SIZES]

    def script(worker):
        choose, residuals = random.Random(f"{seed}/{worker.rank}"), Residuals()
        keys = yield from init(worker, SIZES)
        for step in range(STEPS):
            if step == DROP_STEP:
                residuals.drop()
            for key in choose.sample(keys, len(keys)):
                source = gradient(step, worker.rank, key.size)
                push = Operation(key, choose.randint(-2, 2), Op.SUM, source=source)
                push.rule = Rule(compression=compression).pack()
                push.encoder = residuals.encoder(key, compression, source is not None)
                submit(worker, push)
                if choose.random() < 0.5:
                    yield None
            outs = [np.empty(size, np.float32) for size in SIZES]
            yield submit(
                worker, *(Operation(key, 0, target=out) for key, out in zip(keys, outs, strict=True))
            )
            for out, sums in zip(outs, expected, strict=True):
                assert np.array_equal(out, sums[step]), f"step {step}, size {out.size}"
        return "checked"

    assert Simulator(seed, hosts, servers=1 + seed % 2).run(script) == ["checked"] * len(hosts)


@pytest.mark.parametrize(("seed", "hosts"), [(0, "ab"), (1, "aab"), (2, "aabb")])
def test_a_step_that_comes_back_as_a_change_leaves_workers_with_the_servers_values(seed, hosts):
    rule = Rule("sgd", {"lr": 1.0}, Compression(Coding.TOP_64), pulls_changes=True)

    def script(worker):
        residuals, keys = Residuals(), (yield from init(worker, SIZES))
        held = [np.full(size, -name, np.float32) for name, size in enumerate(SIZES)]
        for step in range(STEPS):
            pushes = []
            for key, out in zip(keys, held, strict=True):
                source = gradient(step, worker.rank, key.size) if step != 1 else None
                pushes.append(push := Operation(key, 0, Op.MEAN, source=source, target=out, rule=rule.pack()))
                push.encoder, push.adds = residuals.encoder(key, rule.compression, source is not None), True
            yield submit(worker, *pushes)
        stored = [np.empty(size, np.float32) for size in SIZES]
        yield submit(worker, *(Operation(key, 0, target=out) for key, out in zip(keys, stored, strict=True)))
        assert all(map(np.array_equal, held, stored))
        yield from barrier(worker)  # Once one has left, the others pull from the servers.
        return np.concatenate(held)

    simulator = Simulator(seed, hosts, servers=2)
    first, *others = simulator.run(script)
    assert all(np.array_equal(first, other) for other in others)
    assert 0 < np.count_nonzero(first[-SIZES[-1] :] != -4) <= 3 * SIZES[-1] // 31
    shards = [simulator.machines[f"server {number}"] for number in range(2)]
    for host in {host for host in hosts if hosts.count(host) > 1}:
        sent = [
            shard.links[rank].sent_bytes
            for shard in shards
            for rank in range(len(hosts))
            if hosts[rank] == host
        ]
        assert sum(sent) < 4.2 * sum(SIZES), "a host pulls only the first values whole"
