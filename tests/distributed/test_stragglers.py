"""`diloco` in elastic jobs, with slow, lost and new workers."""

import itertools
import time

import pytest
import torch

import kvstore
from kvstore.distributed import Communicator
from tests.distributed import test_diloco
from tests.distributed.helpers import all_equal
from tests.distributed.test_diloco import Layers, target
from tests.jobs import FORK, PATIENCE_S, Job, successes
from tests.state.elastic.helpers import die, replaced


def elastic(body, workers=3):
    with Job(workers, 2, workers_min=1) as job:
        return successes([worker.outcome() for worker in job.start(body)])


def train_until(layers, condition):
    deadline_s = time.monotonic() + PATIENCE_S / 2
    while not condition():
        assert time.monotonic() < deadline_s
        layers.train(1)
        time.sleep(0.001)


def share_of_rank_2(weights):
    """How much of the weights comes from its target, if the rest is the one that the others share."""
    unit = target(0, len(weights))
    return (float(weights @ unit / unit.square().sum()) - 1) / 4


@pytest.mark.parametrize("compression", [None, {"type": "qbit", "bits": 8}])
def test_a_quorum_goes_on_without_a_stalled_worker_which_then_counts_again(compression, monkeypatch):
    # With two targets, the weights would depend on which of the first two workers took more steps.
    monkeypatch.setattr(test_diloco, "target", lambda rank, size: target(rank // 2 * 2, size))
    gone_on, done = FORK.Barrier(3), FORK.Event()

    def body(kv):
        options = {"sync_every": 3, "grace": 0.02, "outer_optimizer": "sgd", "compression": compression}
        layers = Layers(Communicator(kv), 5000, **options)
        layers.train(1)
        shared = layers.optimizer._shared.start["0"]
        if kv.rank < 2:
            train_until(layers, lambda: kv.step >= 25)
        without = share_of_rank_2(shared)
        gone_on.wait(PATIENCE_S)
        if kv.rank == 0:
            train_until(layers, lambda: share_of_rank_2(shared) > 0.1)
            done.set()
        train_until(layers, done.is_set)
        return without, all_equal(kv, layers.finish()), kv.num_workers

    first, second, stalled = elastic(body)

    assert abs(first[0]) < 0.05
    assert first[1:] == second[1:] == stalled[1:] == (True, 3)


def test_workers_of_any_pace_may_make_collective_calls_and_save(tmp_path):
    def body(kv):
        layers = Layers(Communicator(kv), sync_every=3, grace=0.05)
        for step in range(1, 41):
            layers.train(1)
            time.sleep(0.004 * kv.rank)
            if step % 13 == 0:
                assert kv.all_reduce(torch.tensor(step)) == 3 * step
            if step == 30:
                kv.save_checkpoint(tmp_path)
                saved = layers.train(0)
        assert all_equal(kv, layers.finish())
        kv.load_checkpoint(tmp_path)
        assert layers.train(0) == saved
        layers.train(5)
        return saved, layers.finish()

    first, *others = elastic(body)
    assert others == [first] * 2


@pytest.mark.parametrize("mode", ["quorum", "lockstep", "all", "next_step"])
def test_a_lost_worker_is_replaced_and_all_end_with_one_model(mode):
    def body(kv, door):
        options = {"quorum": "all"} if mode == "all" else {}
        layers = Layers(Communicator(kv), 5000, sync_every=4, compression={"type": "topk"}, **options)
        kv.enter()
        for step in itertools.count():
            if not kv.joined_late and step == 5 and kv.rank == kv.generation == 0:
                die()
            if not kv.joined_late and step == 20:
                door.wait()
            if kv.generation and kv.num_workers == 3 and (kv.joined_late or step > 20):
                break
            layers.train(1)
            if mode == "lockstep":  # As with a `StopTimer`.
                kv.barrier()
            if mode == "next_step":
                kv.next_step()
        layers.train(9)
        return layers.finish(), kv.num_workers

    first, second, newcomer = replaced(body)

    assert first == second == newcomer
    assert first[1] == 3


def test_an_elastic_sampler_keeps_the_workers_in_step():
    def body(kv):
        layers = Layers(Communicator(kv), sync_every=4)
        for _ in kvstore.ElasticSampler(30, kv=kv):
            time.sleep(0.01 * kv.rank)
            layers.train(1)
        steps, weights = kv.step, layers.finish()
        with pytest.raises(kvstore.Mismatch, match="ElasticSampler"):
            Layers(Communicator(kv), quorum=1)
        reference = Layers(Communicator(kv), sync_every=4, quorum="all")
        reference.train(15)
        return steps, weights == reference.finish()

    assert elastic(body, workers=2) == [(3, True)] * 2
