"""FSDP2 within each replica and kvstore between them, against torch's HSDP and against one process."""

import contextlib
import copy
import functools
import gc
import math
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.utils.checkpoint import checkpoint

import kvstore
from kvserver.features import Feature
from kvstore.distributed import Communicator, data_parallel_distributed_learner, diloco
from kvstore.store import lowlevel
from tests.training.harness import Spy, adamw, is_pending, logged, mlp, sgd
from tests.training.shards.llama import (
    ALONE,
    HSDP,
    KVSTORE,
    Llama,
    Training,
    assert_same,
    mesh,
    shard,
    shared_folder,
    split,
    whole,
)

ALWAYS, NEVER = 0.05, 1e4


def agrees(kv, script, against=(ALONE,), atol=1e-5, **options):
    with logged() as warnings:
        found = Training(KVSTORE, kv, **options)
        script(found)
    for how in against:
        script(expected := Training(how, **options))
        assert_same(found, expected, atol)
    return warnings


@pytest.mark.parametrize("max_norm", [None, ALWAYS, NEVER, math.inf])
def test_a_llama_ends_with_the_weights_of_hsdp_and_of_one_process(kv, max_norm):
    assert not agrees(kv, lambda run: run.train(range(9), max_norm), (ALONE, HSDP))


@pytest.mark.parametrize("by_tensor", [False, True], ids=["fsdp", "tensor parallel"])
@pytest.mark.parametrize("norm_type", [1, 2, math.inf])
def test_each_norm_counts_every_value_once(kv, by_tensor, norm_type):
    def script(run):
        run.train(range(2), 0.01, norm_type=norm_type).train(range(2, 4), NEVER, norm_type=norm_type)

    assert not agrees(kv, script, by_tensor=by_tensor)


@pytest.mark.parametrize("by_tensor", [False, True], ids=["fsdp", "tensor parallel"])
def test_the_estimate_of_a_norm_is_within_a_percent(kv, by_tensor):
    found = Training(KVSTORE, kv, by_tensor=by_tensor).train(range(3), ALWAYS, approximate=True)
    expected = Training(ALONE, by_tensor=by_tensor).train(range(3), ALWAYS)
    assert found.outcome()[1] == pytest.approx(expected.outcome()[1], rel=0.01)
    assert_same(found.train([]), expected, atol=0.05)


@pytest.mark.parametrize("prefetch", [False, True])
def test_a_replica_steps_before_the_other_has_its_gradients_and_gathers_only_new_weights(kv, prefetch):
    run = Training(KVSTORE, kv)
    if prefetch:
        run.net.set_modules_to_forward_prefetch(list(run.net.blocks))
    run.train([0], NEVER)
    loss = run.model(run.batch(1))
    if kv.rank >= 2:
        dist.barrier()
    loss.backward()
    run.clip(NEVER)
    run.optimizer.step()
    run.optimizer.zero_grad()
    if kv.rank < 2:
        assert all(map(is_pending, run.optimizer.param_groups[0]["params"]))
        dist.barrier()
    assert_same(run.train([2], NEVER), Training(ALONE).train(range(3), NEVER))


@pytest.mark.parametrize("max_norm", [ALWAYS, NEVER])
def test_one_worker_alone_may_read_the_norm(kv, max_norm):
    def script(run):
        for number in range(4):
            run.train([number], max_norm)
            if kv.rank == 0:
                assert run.norms[-1].item() > ALWAYS

    agrees(kv, script)


@pytest.mark.parametrize("way", ["no_sync", "set_requires_gradient_sync", "set_requires_all_reduce", None])
def test_accumulation_sends_only_the_sum(kv, way):
    def script(run):
        for step in range(3):
            quiet = way if run.how == KVSTORE else None
            for last in (False, False, True):
                if quiet and quiet != "no_sync":
                    getattr(run.model, quiet)(last)
                with run.model.no_sync() if quiet == "no_sync" and not last else contextlib.nullcontext():
                    run.backward(3 * step + last, 1 / 3)
            run.clip(ALWAYS)
            run.optimizer.step()
            run.optimizer.zero_grad(set_to_none=step > 0)

    agrees(spy := Spy(kv.scope(f"accumulating {way}")), script)
    assert [name for name, *_ in spy.gradients()].count("head.weight") == (3 if way else 9)


def test_mixed_precision(kv):
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    agrees(kv, lambda run: run.train(range(3), ALWAYS), [HSDP], 1e-3, mp_policy=policy)


def test_a_scaler_skips_a_step_everywhere_if_one_shard_overflows(kv):
    def script(run):
        scaler = (kvstore.GradScaler if run.how == KVSTORE else torch.amp.GradScaler)("cpu", 1024)
        for number in range(4):
            overflows = number == 1 and (run.how == ALONE or kv.rank == 3)
            scaler.scale(run.model(run.batch(number)) * (math.inf if overflows else 1)).backward()
            scaler.unscale_(run.optimizer)
            if number != 1:
                run.clip(ALWAYS if number else NEVER)
            scaler.step(run.optimizer)
            scaler.update()
            run.optimizer.zero_grad()
        run.norms.append(scaler.get_scale())

    agrees(kv, script)


OPTIMIZERS = {
    "sgd": sgd,
    "foreach": functools.partial(adamw, foreach=True),
    "fused": functools.partial(adamw, fused=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_keep_their_state_in_dtensors(kv, name):
    found = Training(KVSTORE, kv, optimizer=OPTIMIZERS[name]).train(range(3))
    expected = Training(HSDP, optimizer=OPTIMIZERS[name]).train(range(3))
    assert_same(found, expected)
    states = [
        [{k: whole(one) for k, one in own.items()} for own in run.optimizer.state.values()]
        for run in (found, expected)
    ]
    torch.testing.assert_close(*states, rtol=1e-4, atol=1e-5)


def test_an_optimizer_that_needs_whole_matrices_waits(kv):
    def muon(parameters):
        return torch.optim.Muon([one for one in parameters if one.shape == (16, 16)], 0.01)

    if hasattr(torch.optim, "Muon"):
        (warning,) = agrees(kv, lambda run: run.train(range(2)), [HSDP], 1e-3, optimizer=muon)
        assert "Muon" in warning


def test_torchs_own_clipping_and_a_plain_optimizer(kv):
    found = Training(KVSTORE)
    wrapper = kvstore.DistributedDataParallel(found.net, kv)
    assert_same(found.train(range(3), ALWAYS), Training(ALONE).train(range(3), ALWAYS))
    del wrapper


def test_evaluation_frozen_layers_checkpointed_and_repeated_blocks(kv):
    def script(run):
        run.net.blocks[0].up.requires_grad_(False)
        first, second = run.net.blocks
        first.forward = functools.partial(checkpoint, first.forward, use_reentrant=False)
        run.net.blocks.append(second)
        for number in range(3):
            run.train([number], ALWAYS)
            with torch.no_grad():
                run.model(run.batch(number))

    assert not agrees(kv, script)


@pytest.mark.parametrize("max_norm", [ALWAYS, NEVER])
def test_one_worker_alone_may_read_a_gradient_before_clipping(kv, max_norm):
    def script(run):
        for number in range(3):
            run.backward(number)
            if kv.rank == number:
                assert run.net.norm.weight.grad.shape == (16,)
            run.clip(max_norm)
            run.optimizer.step()
            run.optimizer.zero_grad()

    agrees(kv, script)


def test_compiled_blocks_keep_the_overlap(kv):
    def script(run):
        for block in run.net.blocks if run.how == KVSTORE else ():
            block.compile(backend="eager")
        run.train(range(6), NEVER)

    assert not agrees(kv, script)


def test_a_table_beside_the_shards_counts_once_in_the_norm(kv):
    table, dense = kvstore.Embedding(8, 4, kv=kv), nn.Linear(4, 4, bias=False)
    model = kvstore.DistributedDataParallel(
        fully_shard(nn.Sequential(table, dense), mesh=mesh()["shard"]), kv
    )
    kvstore.TableOptimizer(table, "sgd", lr=0.1)
    model(torch.tensor([kv.rank])).square().sum().backward()
    expected = torch.cat([whole(dense.weight.grad).flatten(), table.mean_grad().values().flatten()]).norm()
    torch.testing.assert_close(model.clip_grad_norm_(math.inf), expected)


def test_a_dropped_model_is_freed(kv):
    run = Training(KVSTORE, kv).train(range(2), NEVER)
    run.outcome()
    net, exchange = weakref.ref(run.net), weakref.ref(run.model._synchronizer.exchange)
    del run
    gc.collect()
    assert (net(), exchange()) == (None, None)


def test_a_kept_state_dict_sees_each_step(kv):
    run = Training(KVSTORE, kv).train([0])
    kept = run.net.state_dict()
    run.train([1])
    shard_of_head = kept["head.weight"].to_local().clone()
    assert torch.equal(shard_of_head, run.net.head.weight.to_local())


def test_replicas_start_from_the_first_ones_shards_and_drift_is_noticed(kv):
    torch.manual_seed(kv.rank // 2)
    model = kvstore.DistributedDataParallel(shard(Llama(), mesh()["shard"]), kv, compare_every=None)
    torch.manual_seed(0)
    assert torch.equal(whole(model.module.head.weight), Llama().head.weight)
    del model
    run = Training(KVSTORE)
    model = kvstore.DistributedDataParallel(run.net, kv, compare_every=1)
    run.net.norm.weight.detach().to_local().add_(kv.rank // 2)
    with pytest.raises(kvstore.Mismatch, match=r"'norm\.weight' have drifted"):
        model(run.batch(0)).backward()


def test_a_resume_from_torchs_distributed_checkpoint(kv):
    def state_of(run):
        return dict(zip(("model", "optimizer"), get_state_dict(run.model, run.optimizer), strict=True))

    with shared_folder(kv) as folder:
        dcp.save(state_of(Training(KVSTORE, kv).train(range(3), ALWAYS)), checkpoint_id=folder)
        expected = Training(ALONE).train(range(6), ALWAYS)
        expected.norms = expected.norms[3:]
        for how in (KVSTORE, HSDP):
            dcp.load(state := state_of(run := Training(how, kv)), checkpoint_id=folder)
            set_state_dict(
                run.model, run.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
            )
            assert_same(run.train(range(3, 6), ALWAYS), expected)


def test_a_resume_from_the_stores_checkpoint(kv):
    run = Training(KVSTORE, own := kv.scope("resumed")).train(range(2), ALWAYS)
    with shared_folder(kv) as folder:
        own.save_checkpoint(folder)
        run.train([7, 8])
        own.load_checkpoint(folder)
    assert_same(run.train(range(2, 4), ALWAYS), Training(ALONE).train(range(4), ALWAYS))


def test_compression_applies_to_each_shard(kv):
    (own := kv.scope("compressed")).set_gradient_compression({"type": "bf16"})
    found = Training(KVSTORE, own).train(range(3), ALWAYS).outcome()[0]["head.weight"]
    expected = Training(ALONE).train(range(3), ALWAYS).outcome()[0]["head.weight"]
    assert 1e-7 < (found - expected).abs().max() < 1e-3


def test_sequence_parallelism_leaves_terms_of_a_gradient(kv):
    def train(ours):
        torch.manual_seed(0)
        net, x = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)), torch.randn(2, 4, 8)
        if ours:
            plan = {
                "0": SequenceParallel(),
                "1": ColwiseParallel(input_layouts=Shard(1)),
                "2": RowwiseParallel(output_layouts=Replicate()),
            }
            net = kvstore.DistributedDataParallel(
                parallelize_module(net, mesh()["shard"], plan), kv, device_mesh=mesh()["replicate"]
            )
            x = x.chunk(2)[kv.rank // 2].chunk(2, 1)[kv.rank % 2]
        optimizer = sgd(net.parameters())
        if ours:
            kvstore.DistributedOptimizer(optimizer, net)
        for _ in range(3):
            net(x).square().mean().backward()
            net.clip_grad_norm_(ALWAYS) if ours else nn.utils.clip_grad_norm_(net.parameters(), ALWAYS)
            optimizer.step()
            optimizer.zero_grad()
        return [whole(one) for one in net.parameters()]

    torch.testing.assert_close(train(True), train(False))


def test_fsdp_over_tensor_parallelism(kv):
    square, run = (
        init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")),
        Training(ALONE, by_tensor=True),
    )
    run.how, run.net = KVSTORE, shard(split(run.net, square["tp"]), square["dp"])
    with logged() as warnings:
        run.model = kvstore.DistributedDataParallel(run.net, kv)
    assert ["nothing to average" in one for one in warnings] == [True] * (kv.rank == 0)
    run.optimizer = kvstore.DistributedOptimizer(adamw(run.net.parameters()), run.model)
    assert_same(run.train(range(3), ALWAYS), Training(ALONE, by_tensor=True).train(range(3), ALWAYS))


@pytest.mark.parametrize("compression", [None, {"type": "bf16"}])
def test_diloco_merges_shards_as_it_merges_whole_models(kv, compression):
    def train(sharded, folder):
        run = Training(KVSTORE if sharded else ALONE)
        store = kv.scope(
            f"diloco {compression} {sharded}", ranks=None if sharded else [kv.rank % 2, kv.rank % 2 + 2]
        )
        run.optimizer = diloco(run.optimizer, run.net, 4, 2, 1, compression, communicator=Communicator(store))
        if not sharded:
            run.batch = lambda number, all_of=run.batch: all_of(number).chunk(2)[kv.rank // 2]
        run.train(range(5), ALWAYS)
        if sharded:
            store.save_checkpoint(folder)
            run.train([9, 9])
            store.load_checkpoint(folder)
        run.train(range(5, 7), ALWAYS)
        with torch.no_grad():
            run.net(run.batch(0))
            run.optimizer.synchronize()
            run.norms = [run.net(Training.batch(run, 0)[:0].new_ones(1, 7))]
        return run

    with shared_folder(kv) as folder:
        assert_same(train(True, folder), train(False, folder), 1e-3 if compression else 1e-4)


def test_what_cannot_work_is_refused(kv):
    wrap = functools.partial(kvstore.DistributedDataParallel, kv=kv)
    with pytest.raises(ValueError, match="sharded model cannot be used with an HSDP mesh"):
        wrap(shard(Llama(), mesh()))
    fully_shard((net := Llama()).blocks[0], mesh=mesh()["shard"])
    with pytest.raises(ValueError, match=r"'temperature'.* with trained parameters outside fully_shard"):
        wrap(net)
    model = wrap(net := shard(Llama(), mesh()["shard"]))
    with pytest.raises(ValueError, match="sharded model cannot be used with update_on_kvstore=True"):
        kvstore.DistributedOptimizer(sgd(net.parameters()), model, update_on_kvstore=True)
    with pytest.raises(RuntimeError, match=r"sharded model cannot be used with model\.join"), model.join():
        pass
    with pytest.raises(kvstore.Mismatch, match="sharded model cannot be used with CNTK's learners"):
        data_parallel_distributed_learner(sgd(net.parameters()), communicator=Communicator(kv))
    with pytest.raises(ValueError, match="A sharded model needs no process_group"):
        wrap(shard(Llama(), mesh()["shard"]), process_group=mesh()["shard"].get_group())
    with pytest.raises(kvstore.Mismatch, match="no whole number of replicas"):
        wrap(shard(Llama(), mesh()["shard"]), kv=kv.scope("half", ranks=[kv.rank % 2, kv.rank % 2 + 2]))


def test_fsdp1_and_jobs_without_common_steps_are_refused(kv):
    nn.Module.__init__(old := object.__new__(FullyShardedDataParallel))
    with pytest.raises(ValueError, match="FullyShardedDataParallel cannot be used"):
        kvstore.DistributedDataParallel(nn.Sequential(old), kv)
    for feature in (Feature.ELASTIC, Feature.ASYNC):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(lowlevel.job(kv), "features", (feature,))
            with pytest.raises(ValueError, match=f"sharded model cannot be used with {feature.value}"):
                kvstore.DistributedDataParallel(shard(Llama(), mesh()["shard"]), kv)


def test_sharding_after_wrapping_is_refused(kv):
    model = kvstore.DistributedDataParallel(net := Llama(), kv)
    shard(net, mesh()["shard"])
    with pytest.raises(RuntimeError, match="newer than the wrapper"):
        model(torch.ones(1, 7, dtype=torch.int64)).backward()


@pytest.mark.parametrize("argument", ["process_group", "device_mesh"])
def test_a_process_group_averages_among_its_own_workers(kv, argument):
    group = mesh()["replicate"]
    options = {argument: group.get_group() if argument == "process_group" else group}
    torch.manual_seed(kv.rank)
    net, x = nn.Sequential(mlp(), nn.BatchNorm1d(8)), torch.randn(4, 8)
    theirs = nn.parallel.DistributedDataParallel(copy.deepcopy(net), process_group=group.get_group())
    ours = kvstore.DistributedDataParallel(net, kv, **options)
    assert (ours.kv.num_workers, ours.process_group) == (2, group.get_group())
    for model in (theirs, ours):
        optimizer = sgd(model.parameters())
        for _ in range(2 + kv.rank % 2):
            optimizer.zero_grad()
            model(x).tanh().mean().backward()
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
