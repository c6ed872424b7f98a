"""What is no longer used is given back, on the worker, the coordinator and the servers."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import kvstore
from kvserver.limits import COLLECTIVE_BYTES_MAX, COLLECTIVE_KEYS_MAX
from kvstore.distributed import Communicator, block_momentum_distributed_learner
from kvstore.ops.collectives import calls as collectives
from tests.jobs import run_job
from tests.state.elastic.helpers import die, replaced


def held_bytes(kv):
    """In a store of this process alone."""
    return sum(segment.contents.stored.nbytes for segment in kv._engine._shard.segments.values())


def placed_bytes(kv):
    return sum(kv._engine._coordinator.store.catalog.placer.loads_bytes)


def test_all_reduce_keeps_a_bounded_number_of_shapes_and_no_large_one():
    kv = kvstore.create("local")
    for size in range(4000, 4000 + 3 * COLLECTIVE_KEYS_MAX):
        kv.all_reduce(np.ones(size))
    assert len(kv._engine._shard.segments) <= COLLECTIVE_KEYS_MAX
    kv.all_reduce(np.ones(COLLECTIVE_BYTES_MAX + 1, np.int8))
    assert held_bytes(kv) == placed_bytes(kv) == 0
    assert len(kv._engine.worker.keys) < 3
    assert not kv._engine.worker.transfers._opened


@pytest.mark.parametrize("options", [{}, {"type": "dist_async"}], ids=str)
def test_keys_are_not_freed_under_a_worker_that_is_behind(monkeypatch, options):
    monkeypatch.setattr(collectives, "COLLECTIVE_KEYS_MAX", 2)

    def body(kv):
        if kv.rank:
            kv.barrier()
        handles = [kv.all_reduce(np.full(1 + size % 7 * 9000, size), async_op=True) for size in range(40)]
        if not kv.rank:
            kv.barrier()
        return [set(handle.wait().tolist()) for handle in handles]

    assert run_job(body, servers=2, **options) == [[{2 * size} for size in range(40)]] * 2


def test_a_newcomer_takes_up_the_calls_where_the_others_are(monkeypatch):
    monkeypatch.setattr(collectives, "COLLECTIVE_KEYS_MAX", 2)

    def body(kv, door):
        kv.enter()
        while kv.step < 8:
            if (kv.step, kv.rank) == (2, 0):
                die()
            if kv.step == 4:
                door.wait()
            sums = [kv.all_reduce(np.ones(size))[0] for size in (1, 2 + kv.step)]
            kv.next_step()
        return sums

    assert replaced(body) == [[3, 3]] * 3


@pytest.mark.parametrize("how", ["workers", "servers", "learner"])
def test_the_servers_hold_a_model_once_and_only_while_the_script_does(how):
    kv = kvstore.create("local")
    gc.disable()
    try:
        for _ in range(3):
            net = nn.Sequential(nn.Linear(2000, 2000, bias=False).requires_grad_(False), nn.Linear(2000, 500))
            model, optimizer, weight = net, torch.optim.SGD(net[1].parameters()), weakref.ref(net[1].weight)
            if how == "learner":
                optimizer = block_momentum_distributed_learner(optimizer, 1, communicator=Communicator(kv))
            else:
                model = kvstore.DistributedDataParallel(net, kv)
                optimizer = kvstore.DistributedOptimizer(optimizer, model, how == "servers")
            model(torch.ones(2000)).sum().backward()
            optimizer.step(*[1] * (how == "learner"))
            assert 4_000_000 < placed_bytes(kv) < 4_100_000
            del net, model, optimizer
    finally:
        gc.enable()
    gc.collect()
    kv.scope("another")
    assert (weight(), held_bytes(kv)) == (None, 0)
