"""What goes otherwise on a GPU, imitated on the CPU. `test_cuda.py` has the same on a real one."""

import _thread
import contextlib
import queue

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import kvstore
from kvstore.torch_internals import internals
from kvstore.training.exchange.norms.sketch import LocalNorms, Measures
from tests.jobs import PATIENCE_S, run_job
from tests.training.harness import (
    LanguageModel,
    Run,
    agrees_with_ddp,
    assert_same_on_all_ranks,
    mlp,
    rank_0_first,
)


class Graphed(nn.Module):
    """As under CUDA graphs, its gradient lies in a pool that its next forward pass overwrites."""

    def __init__(self, width, pool):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, 8) / 8)
        memory = np.zeros((width, 8), np.float32)
        own = torch.zeros(width, 8)
        in_pool = {"foreign": lambda: torch.from_numpy(memory), "a view": own.detach}[pool]

        class Product(torch.autograd.Function):
            @staticmethod
            def forward(context, x, weight):
                context.save_for_backward(x, weight)
                return x @ weight.T

            @staticmethod
            def backward(context, gradient):
                x, weight = context.saved_tensors
                return gradient @ weight, in_pool().copy_(gradient.T @ x)

        self.product, self.in_pool = Product.apply, in_pool

    def forward(self, x):
        self.in_pool().fill_(99)
        return self.product(x, self.weight).view(4, -1, 8).mean(1)


@pytest.mark.parametrize("on_servers", [False, True])
@pytest.mark.parametrize("pool", ["foreign", "a view"])
@pytest.mark.parametrize("width", [8, 8000], ids=["in a bucket", "alone"])
def test_a_gradient_in_a_graphs_pool_outlives_the_next_forward_pass(kv, width, pool, on_servers):
    def script(run):
        return run.train(*run.wrap(nn.Sequential(Graphed(width, pool), Graphed(width, pool))), steps=5)

    agrees_with_ddp(kv, script, on_servers=on_servers)


@contextlib.contextmanager
def with_other_last_bits():
    with pytest.MonkeyPatch.context() as patch:
        real = internals.norm_of_each
        patch.setattr(internals, "norm_of_each", lambda *given: [one * (1 + 2**-22) for one in real(*given)])
        yield


@pytest.mark.parametrize("on_servers", [False, True])
def test_workers_whose_norms_differ_in_the_last_bit_clip_by_one_factor(kv, on_servers):
    def script(run):
        with with_other_last_bits() if run.rank else contextlib.nullcontext():
            model, optimizer = run.wrap(mlp())
            for step in range(10):
                optimizer.zero_grad()
                run.backward(run.loss(model))
                run.clip(model, 0.01 if step % 3 else 1000)
                optimizer.step()
                with rank_0_first():
                    model.state_dict()
        assert_same_on_all_ranks(model.parameters())
        return model.state_dict()

    agrees_with_ddp(kv, script, on_servers=on_servers)


class OnADeviceThread(torch.autograd.Function):
    """Runs the backward pass of `loss` on a thread that Python did not start, inside the caller's own."""

    @staticmethod
    def forward(context, anchor, losses):
        context.losses = losses
        return anchor.clone()

    @staticmethod
    def backward(context, gradient):
        def run():
            try:
                outcomes.put(context.losses[0].backward())
            except BaseException as error:
                outcomes.put(error)

        outcomes = queue.SimpleQueue()
        _thread.start_new_thread(run, ())
        if error := outcomes.get():
            raise error
        return gradient, None


def test_uneven_batches_are_a_deadlock_also_when_autograds_thread_waits():
    def body(kv):
        model = kvstore.DistributedDataParallel(mlp(), kv)
        with pytest.raises(kvstore.Deadlock):  # noqa: PT012
            for _ in range(2 + kv.rank):
                loss = model(torch.ones(8)).sum()
                OnADeviceThread.apply(torch.ones((), requires_grad=True), [loss]).backward()
            kv.barrier()

    run_job(body, timeout=PATIENCE_S / 2)


def test_the_comm_hook_completes_its_future_on_the_gradients_device(kv):
    @contextlib.contextmanager
    def device_of(tensor):
        chosen.append(tensor)
        yield
        chosen.pop()

    def set_result(future, result):
        completed_on.append([one.numel() for one in chosen])
        real(future, result)

    chosen, completed_on, real = [], [], torch.futures.Future.set_result
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 8))
    model.register_comm_hook(kv, kvstore.ddp_comm_hook)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "device_of", device_of)
        patch.setattr(torch.futures.Future, "set_result", set_result)
        Run().loss(model).backward()
    assert completed_on == [[72]]


def test_a_default_device_changes_nothing(kv):
    def script(run):
        net = nn.Sequential(LanguageModel(), nn.BatchNorm1d(8), mlp())
        model, optimizer = run.wrap(net)
        for inputs in torch.randn(3, 4, 8):
            with torch.device("meta"):
                optimizer.zero_grad()
                model(inputs).square().mean().backward()
                run.clip(model, 0.01)
                optimizer.step()
        return [one.detach() for one in model.parameters()]

    agrees_with_ddp(kv, script)
    agrees_with_ddp(kv, script, on_servers=True)
    table = kvstore.Embedding(9, 2, padding_idx=3, kv=kv)
    ids = torch.tensor([2, 3])
    with torch.device("meta"):
        rows = table.read_rows(ids)
    assert rows.ne(0).tolist() == [[True, True], [False, False]]


def test_the_sketch_of_rows_adds_in_a_fixed_order_on_a_device():
    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            used.add(operator.overloadpacket.__name__)
            return operator(*args, **kwargs or {})

    used, norms = set(), LocalNorms({"table": 80}, Measures(sketch=True))
    with Operators():
        norms._fold_rows(torch.arange(3, device="meta"), torch.ones(3, 8, device="meta"), 0)
    assert "index_put_" in used
    assert used.isdisjoint({"index_add_", "scatter_add_", "put_"})


class Opaque(nn.Parameter):
    """It intercepts calls itself, so no guard can see its reads."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})


def test_a_parameter_without_a_guard_gets_the_mean_where_it_was_not_used(kv):
    class OnRank1(nn.Module):
        def __init__(self):
            super().__init__()
            self.always, self.shift = nn.Linear(8, 8), Opaque(torch.zeros(40_000))

        def forward(self, x):
            return self.always(x) + (self.shift.sum() if torch.distributed.get_rank() else 0)

    def script(run):
        return run.train(*run.wrap(OnRank1(), find_unused_parameters=True))

    agrees_with_ddp(kv, script, atol=1e-2)
