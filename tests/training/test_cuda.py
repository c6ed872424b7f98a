"""Training on a real GPU, which two workers share, against torch's DDP."""

import contextlib
import tempfile

import pytest
import torch
from torch import nn

import kvstore
from kvstore.training.exchange.parameters import groups
from tests.jobs import PATIENCE_S, run_job
from tests.ops.cuda.devices import Cuda
from tests.training.harness import LanguageModel, Run, adamw, agrees_with_ddp, assert_same_on_all_ranks, mlp
from tests.training.test_as_on_a_gpu import with_other_last_bits

pytestmark = pytest.mark.gpu


def beside_gloo(body):
    def main(kv):
        groups.ONE_HOST_GROUP_BYTES = groups.SMALL_BYTES
        torch.distributed.init_process_group("gloo", f"file://{folder}/gloo", world_size=2, rank=kv.rank)
        torch.backends.cudnn.deterministic, torch.backends.cudnn.allow_tf32 = True, False
        body(kv)

    with tempfile.TemporaryDirectory() as folder:
        run_job(main, servers=2, env={"GLOO_SOCKET_IFNAME": "lo"})


def train(model, optimizer, batch, steps=4):
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(batch().cuda()).square().mean()
        Cuda().lag()
        loss.backward()
        Cuda().lag()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("options", [{}, {"lazy": False}, {"on_servers": True}], ids=str)
def test_a_convolutional_network(options):
    def script(run):
        layers = nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 128, 3)
        net = nn.Sequential(*layers).cuda().to(memory_format=torch.channels_last)
        train(*run.wrap(net, adamw(net.parameters()), device_ids=[0]), lambda: torch.randn(4, 3, 8, 8))
        return [parameter.detach().clone() for parameter in net.parameters()]

    beside_gloo(lambda kv: agrees_with_ddp(kv, script, atol=1e-4, **options))


def test_sparse_gradients():
    def script(run):
        net = nn.Sequential(nn.Embedding(500, 8, sparse=True), mlp()).cuda()
        return train(*run.wrap(net, torch.optim.SGD(net.parameters(), 0.1)), lambda: torch.randint(500, (9,)))

    beside_gloo(lambda kv: agrees_with_ddp(kv, script))


def test_a_layer_on_a_stream_of_its_own():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.main, self.side, self.stream = mlp(), mlp(), torch.cuda.Stream()

        def forward(self, x):
            self.stream.wait_stream(torch.cuda.current_stream())
            Cuda().lag()
            y = self.main(x)
            with torch.cuda.stream(self.stream):
                z = self.side(x)
            torch.cuda.current_stream().wait_stream(self.stream)
            return y + z

    def script(run):
        return train(*run.wrap(Branches().cuda()), lambda: torch.randn(4, 8))

    beside_gloo(lambda kv: agrees_with_ddp(kv, script))


def test_a_read_on_another_stream_leaves_the_updates_on_the_training_stream():
    def script(run):
        model, optimizer = run.wrap(net := mlp().cuda())
        side, seen = torch.cuda.Stream(), []
        for _ in range(3):
            optimizer.zero_grad()
            run.backward(model(torch.randn(4, 8).cuda()).square().mean())
            optimizer.step()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                Cuda().lag()
                net[0].bias.detach()
            seen.append(net[0].bias.detach().cpu())
        return seen

    beside_gloo(lambda kv: agrees_with_ddp(kv, script))


def test_the_comm_hook():
    def script(run):
        model = nn.parallel.DistributedDataParallel(mlp().cuda())
        if run.ours:
            model.register_comm_hook(run.kv, kvstore.ddp_comm_hook)
        return train(model, adamw(model.parameters()), lambda: torch.randn(4, 8))

    beside_gloo(lambda kv: agrees_with_ddp(kv, script, atol=1e-5))


@pytest.mark.parametrize("net", [mlp, LanguageModel])
@pytest.mark.parametrize("max_norm", [0.1, 1000])
def test_mixed_precision_with_a_scaler_and_clipping(net, max_norm):
    def script(run):
        model, optimizer = run.wrap(net().cuda())
        scaler = kvstore.GradScaler(init_scale=2.0**22)
        for _ in range(8):
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = model(torch.randn(4, 8).cuda()).square().mean()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            run.clip(model, max_norm)
            scaler.step(optimizer)
            scaler.update()
        return model.state_dict(), scaler.get_scale()

    beside_gloo(lambda kv: agrees_with_ddp(kv, script, atol=1e-4))


def test_a_step_waits_for_no_other_stream():
    def body(kv):
        model = kvstore.DistributedDataParallel(mlp().cuda(), kv)
        optimizer = kvstore.DistributedOptimizer(adamw(model.parameters()), model)
        main = torch.cuda.current_stream()
        train(model, optimizer, lambda: torch.randn(4, 8), steps=2)
        with torch.cuda.stream(torch.cuda.Stream()), Cuda().stalled(), torch.cuda.stream(main):
            train(model, optimizer, lambda: torch.randn(4, 8), steps=1)

    beside_gloo(body)


def test_a_table_and_a_checkpoint(tmp_path):
    def body(kv):
        table = kv.scope("table")
        table.init("rows", torch.ones(50, 4, device="cuda"), sparse=True)
        rows = table.row_sparse_pull("rows", row_ids=torch.tensor([3, 7], device="cuda"))
        assert rows.is_cuda
        assert rows.to_dense().sum().item() == 8
        model = kvstore.DistributedDataParallel(mlp().cuda(), kv)
        optimizer = kvstore.DistributedOptimizer(adamw(model.parameters()), model)
        train(model, optimizer, lambda: torch.ones(4, 8), steps=1)
        kv.save_checkpoint(tmp_path / "saved")
        expected = {
            name: one.clone() for name, one in train(model, optimizer, lambda: torch.ones(4, 8)).items()
        }
        kv.load_checkpoint(tmp_path / "saved")
        torch.testing.assert_close(
            train(model, optimizer, lambda: torch.ones(4, 8)), expected, rtol=0, atol=0
        )

    beside_gloo(body)


def test_blocks_that_were_compiled_into_cuda_graphs():
    def script(run):
        net = nn.Sequential(mlp(), mlp()).cuda()
        if run.ours:
            for block in net:
                block.compile(mode="reduce-overhead")

        def batch():
            torch.compiler.cudagraph_mark_step_begin()
            return torch.randn(4, 8)

        return train(*run.wrap(net), batch, steps=8)

    beside_gloo(lambda kv: agrees_with_ddp(kv, script, atol=1e-4))


def test_workers_whose_norms_differ_in_the_last_bit():
    def body(kv):
        run = Run(kv)
        with with_other_last_bits() if run.rank else contextlib.nullcontext():
            model, optimizer = run.wrap(mlp().cuda())
            optimizer.register_step_pre_hook(lambda *_: (run.clip(model, 0.01), None)[1])
            assert_same_on_all_ranks(
                one.cpu() for one in train(model, optimizer, lambda: torch.randn(4, 8)).values()
            )

    beside_gloo(body)


def test_uneven_batches_are_a_deadlock():
    def body(kv):
        model = kvstore.DistributedDataParallel(mlp().cuda(), kv)
        with pytest.raises(kvstore.Deadlock):  # noqa: PT012
            train(model, adamw(model.parameters()), lambda: torch.randn(4, 8), steps=2 + kv.rank)
            kv.barrier()

    run_job(body, timeout=PATIENCE_S / 2)


def test_the_comm_hook_opens_no_context_on_the_first_gpu():
    def body(kv):
        torch.cuda.set_device(last := torch.cuda.device_count() - 1)
        model = nn.parallel.DistributedDataParallel(mlp().cuda())
        model.register_comm_hook(kv, kvstore.ddp_comm_hook)
        train(model, adamw(model.parameters()), lambda: torch.randn(4, 8))
        assert [one for one in range(last + 1) if torch._C._cuda_hasPrimaryContext(one)] == [last]

    beside_gloo(body)


def test_a_table_with_padding_under_a_default_device():
    def body(kv):
        torch.set_default_device("cuda")
        rows = kvstore.Embedding(9, 2, padding_idx=3, kv=kv).read_rows(torch.tensor([2, 3]))
        assert rows.ne(0).tolist() == [[True, True], [False, False]]

    run_job(body)


def test_approximate_clipping_gives_the_same_bits_in_each_run():
    def body(kv):
        torch.manual_seed(kv.rank)
        model = kvstore.DistributedDataParallel(LanguageModel().cuda(), kv)
        optimizer = kvstore.DistributedOptimizer(adamw(model.parameters()), model)
        norms = []
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.randn(64, 8).cuda()).square().mean().backward()
            norms.append(model.clip_grad_norm_(1e-4, approximate=True).item())
            optimizer.step()
        return norms

    assert run_job(body, deterministic=True) == run_job(body, deterministic=True)
