"""What users do on GPUs, each against a reference. Without a GPU, the same runs on the CPU with Gloo.

Workers share GPUs if there are too few. NCCL does not allow that, so it then has groups of one worker.
"""

import contextlib
import copy
import functools
import tempfile

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy

import kvstore
from kvstore.distributed import Communicator, diloco
from kvstore.training.exchange.parameters import groups
from tests.jobs import run_job
from tests.training.harness import LanguageModel, Run, adamw, agrees_with_ddp, mlp, sgd
from tests.training.shards import llama

GPUS = torch.cuda.device_count()  # Unlike `is_available`, this leaves CUDA usable after a fork.
DEVICE = "cuda" if GPUS else "cpu"
fused_adamw = functools.partial(adamw, fused=True)


def on_workers(body, workers=2):
    def main(kv):
        groups.ONE_HOST_GROUP_BYTES = groups.SMALL_BYTES
        if GPUS:
            torch.cuda.set_device(kv.rank % GPUS)
        backend = "cpu:gloo,cuda:nccl" if workers <= GPUS else "gloo"
        dist.init_process_group(backend, f"file://{folder}/group", world_size=workers, rank=kv.rank)
        body(kv)
        kv.barrier()

    with tempfile.TemporaryDirectory() as folder:
        run_job(main, workers, servers=2, env={"GLOO_SOCKET_IFNAME": "lo"}, timeout=200)


@contextlib.contextmanager
def without_waiting_for_the_gpu():
    """torch raises at any operator that synchronizes, on any thread."""
    if GPUS:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if GPUS:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("max_norm", [0.01, 1000])
def test_bfloat16_autocast_with_fused_adamw_buffers_and_a_tied_embedding(max_norm):
    def script(run):
        net = nn.Sequential(LanguageModel(), nn.BatchNorm1d(8, eps=0.1), mlp()).to(DEVICE)
        (model, optimizer), norms = run.wrap(net, fused_adamw(net.parameters())), []
        for inputs in torch.randn(9, 4, 8).to(DEVICE):
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = model(inputs).float().square().mean()
            run.backward(loss)
            norms.append(run.clip(model, max_norm))
            optimizer.step()
        return model.state_dict(), [norm.item() for norm in norms]

    on_workers(lambda kv: agrees_with_ddp(kv, script, atol=5e-3))


def test_a_steady_step_synchronizes_nothing():
    def body(kv):
        net = nn.Sequential(mlp(), nn.BatchNorm1d(8)).to(DEVICE)
        model, optimizer = Run(kv).wrap(net, fused_adamw(net.parameters()))
        before = net[0][0].weight.detach().clone()
        for step, inputs in enumerate(torch.randn(7, 4, 8).to(DEVICE)):
            with without_waiting_for_the_gpu() if step > 3 else contextlib.nullcontext():
                optimizer.zero_grad()
                model(inputs).tanh().mean().backward()
                optimizer.step()
        assert not torch.equal(net[0][0].weight, before)

    on_workers(body)


def test_compiled_blocks_with_cuda_graphs_and_clipping():
    def script(run):
        net = nn.Sequential(mlp(), mlp()).to(DEVICE)
        for block in net if run.ours else ():
            block.compile(**{"mode": "reduce-overhead"} if GPUS else {"backend": "aot_eager"})
        model, optimizer = run.wrap(net, fused_adamw(net.parameters()))
        for inputs in torch.randn(8, 4, 8).to(DEVICE):
            torch.compiler.cudagraph_mark_step_begin()
            optimizer.zero_grad()
            run.backward(model(inputs).square().mean())
            run.clip(model, 0.05)
            optimizer.step()
        return model.state_dict()

    on_workers(lambda kv: agrees_with_ddp(kv, script, atol=1e-4))


def test_fsdp2_as_two_replicas_of_two_shards():
    def body(kv):
        for max_norm in (0.05, 1e4):
            options = {"device": DEVICE, "optimizer": fused_adamw}
            found = llama.Training(llama.KVSTORE, kv, **options).train(range(5), max_norm)
            llama.assert_same(found, llama.Training(llama.ALONE, **options).train(range(5), max_norm), 1e-4)

    on_workers(body, workers=4)


def test_fsdp2_in_bfloat16_on_nccl_groups_of_one_worker():
    def body(kv):
        own = dist.new_subgroups(1, backend="nccl" if GPUS else "gloo")[0]
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        run = llama.Training(llama.ALONE, device=DEVICE)
        run.how, net = (
            llama.KVSTORE,
            llama.shard(run.net, DeviceMesh.from_group(own, DEVICE), mp_policy=policy),
        )
        run.model = kvstore.DistributedDataParallel(net, kv)
        run.optimizer = kvstore.DistributedOptimizer(sgd(net.parameters()), run.model)
        for step in range(4):
            run.train([step], 1.0)
            dist.all_reduce(ones := torch.ones(3, device=DEVICE), group=own)  # While gradients travel.
            assert ones.tolist() == [1, 1, 1]
        expected = llama.Training(llama.ALONE, device=DEVICE, optimizer=sgd).train(range(4), 1.0)
        torch.testing.assert_close(run.outcome(), expected.outcome(), rtol=0.03, atol=3e-3)

    on_workers(body)


def test_diloco_at_every_step_is_ddp_with_sgd():
    def body(kv):
        torch.manual_seed(0)
        net = mlp().to(DEVICE)
        ddp = nn.parallel.DistributedDataParallel(copy.deepcopy(net))
        plain = functools.partial(torch.optim.SGD, lr=0.1)
        learner = diloco(
            plain(net.parameters()), net, 1, outer_optimizer="sgd", communicator=Communicator(kv)
        )
        torch.manual_seed(kv.rank)
        batches = torch.randn(4, 4, 8).to(DEVICE)
        for model, optimizer in ((net, learner), (ddp, plain(ddp.parameters()))):
            for inputs in batches:
                optimizer.zero_grad()
                model(inputs).square().mean().backward()
                optimizer.step()
        learner.synchronize()
        torch.testing.assert_close(net.state_dict(), ddp.module.state_dict())

    on_workers(body)


@pytest.mark.parametrize("ids_on", sorted({"cpu", DEVICE}))
def test_a_table(ids_on):
    def body(kv):
        torch.manual_seed(0)
        weight = torch.randn(50, 4, device=DEVICE)
        table = kvstore.Embedding.from_pretrained(weight, freeze=False, padding_idx=7, kv=kv)
        whole = nn.Embedding.from_pretrained(weight.clone(), freeze=False, padding_idx=7)
        optimizers = kvstore.TableOptimizer(table, "sgd", lr=0.5), torch.optim.SGD(whole.parameters(), 0.5)
        for ids in torch.randint(10, (4, 2, 6)):
            table(ids[kv.rank].to(ids_on)).square().mean().backward()
            whole(ids.to(DEVICE)).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        torch.testing.assert_close(table.read_rows(range(50)), whole.weight.detach().cpu())

    on_workers(body)


def test_trainer(tmp_path):
    transformers = pytest.importorskip("transformers", "5.27")
    from kvstore.integrations.transformers import Trainer

    def train(kind, **options):
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
        )
        model, rows = transformers.LlamaForCausalLM(config), torch.randint(64, (16, 8))
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=4,
            per_device_train_batch_size=2,
            learning_rate=0.01,
            adam_epsilon=1e-3,
            bf16=bool(GPUS),
            use_cpu=not GPUS,
            ddp_backend=None if GPUS >= 2 else "gloo",
            save_strategy="no",
            disable_tqdm=True,
        )
        data = [{"input_ids": row, "labels": row} for row in rows]
        (trainer := kind(model, arguments, train_dataset=data, **options)).train()
        assert isinstance(trainer.model_wrapped, nn.parallel.DistributedDataParallel)
        return model.state_dict()

    def body(kv):
        local_rank = str(kv.rank % (GPUS or 2))
        with pytest.MonkeyPatch.context() as patch:
            for name, value in {
                "RANK": kv.rank,
                "LOCAL_RANK": local_rank,
                "WORLD_SIZE": 2,
                "LOCAL_WORLD_SIZE": 2,
            }.items():
                patch.setenv(name, str(value))
            torch.testing.assert_close(train(Trainer, kv=kv), train(transformers.Trainer), rtol=0, atol=1e-3)

    on_workers(body)
