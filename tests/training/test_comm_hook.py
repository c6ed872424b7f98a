"""torch's own DDP, with its buckets sent through the store."""

import gc
import threading

import pytest
import torch
from torch import nn

import kvstore
from tests.jobs import eventually
from tests.training.harness import Spy, agrees_with_ddp, mlp, sgd


@pytest.mark.parametrize("options", [{}, {"bucket_cap_mb": 0.001, "gradient_as_bucket_view": True}])
def test_two_models_with_the_hook_agree_with_gloo(kv, options):
    spy = Spy(kv.scope(f"hook {options}"))

    def script(run):
        models = [
            nn.parallel.DistributedDataParallel(net, **options) for net in (mlp(), mlp(), nn.Linear(8, 8))
        ]
        for model in models if run.ours else []:
            model.register_comm_hook(spy, kvstore.ddp_comm_hook)
        together = nn.Sequential(*models)
        return run.train(together, sgd(together.parameters()), steps=4)

    agrees_with_ddp(kv, script)
    assert len(spy.calls) >= 3 * 4


def test_the_stats_count_the_wait_for_the_buckets(kv):
    model = nn.parallel.DistributedDataParallel(mlp())
    model.register_comm_hook(kv, kvstore.ddp_comm_hook)
    for _ in range(2):
        model(torch.ones(2, 8)).sum().backward()
    loss = model(torch.ones(2, 8)).sum()
    kv.stats(reset=True)

    def waits():
        return [cause for cause, _ in kv.stats().longest_waits if "bucket" in cause]

    def let_rank_1_start():
        eventually(lambda: kv._engine.waits._blocked, "rank 0 waits")
        torch.distributed.barrier()

    helper = threading.Thread(target=torch.distributed.barrier if kv.rank else let_rank_1_start)
    helper.start()
    if kv.rank:
        helper.join()
    loss.backward()
    helper.join()
    assert kv.rank or waits()


def test_an_error_of_the_store_reaches_backward(kv):
    scope = kv.scope("hook error")
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 8))
    model.register_comm_hook(scope, kvstore.ddp_comm_hook)
    scope.scope("ddp_comm_hook#1").init("bucket of 72", torch.zeros(3))
    with pytest.raises((RuntimeError, kvstore.Mismatch), match="bucket of 72"):
        model(torch.ones(8)).sum().backward()


def test_the_keys_of_a_dropped_model_are_released(kv):
    def keys_in_use():
        return sum(len(keys) for name, keys in kv._engine.worker.keys.items() if name[:-1] == scope._scope)

    scope, counts = kv.scope("hook of dropped models"), []
    for _ in range(4):
        model = nn.parallel.DistributedDataParallel(mlp())
        model.register_comm_hook(scope, kvstore.ddp_comm_hook)
        for _ in range(2):
            model(torch.ones(1, 8)).sum().backward()
        counts.append(keys_in_use())
        del model
        gc.collect()
    assert counts[0] > 0
    assert counts == counts[:1] * 4
