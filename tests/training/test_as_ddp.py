"""The wrapper, given to code that was written for torch's."""

import collections
import copy

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.join import Join
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.utils.rnn import PackedSequence, pack_sequence

import kvstore
from tests.training.harness import (
    Run,
    Spy,
    adamw,
    agrees_with_ddp,
    assert_same_on_all_ranks,
    mlp,
    with_statistics,
)


@pytest.mark.parametrize("on_servers", [False, True])
def test_torchs_distributed_checkpoint(kv, on_servers):
    def script(run):
        net = mlp()
        model, optimizer = run.wrap(net, adamw(net.parameters()))
        run.train(model, optimizer)
        weights, state = torch.utils._pytree.tree_map_only(
            torch.Tensor, torch.clone, get_state_dict(model, optimizer)
        )
        assert weights.keys() == net.state_dict().keys()
        run.train(model, optimizer)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
        return weights, run.train(model, optimizer)

    agrees_with_ddp(kv, script, on_servers=on_servers)


def test_what_only_averages_or_tunes_is_taken_and_other_hooks_say_why_not(kv):
    def script(run):
        model, optimizer = run.wrap(mlp())
        assert isinstance(model, nn.parallel.DistributedDataParallel)
        assert (model.process_group, model.device) == (torch.distributed.group.WORLD, torch.device("cpu"))
        model.register_comm_hook(None, default_hooks.allreduce_hook)
        model._set_static_graph()
        return run.train(model, optimizer)

    agrees_with_ddp(kv, script)
    with pytest.raises(
        RuntimeError, match=r"fp16_compress_hook needs torch's buckets.*set_gradient_compression"
    ):
        Run(kv).wrap(mlp())[0].register_comm_hook(None, default_hooks.fp16_compress_hook)


def test_torchs_attributes_have_its_values_or_say_why_not(kv):
    names = ["device_type", "dim", "find_unused_parameters", "gradient_as_bucket_view", "mixed_precision"]
    names += ["is_multi_device_module", "parameters_to_ignore"]
    names += ["require_backward_grad_sync", "require_forward_param_sync"]

    def seen_by(run):
        net = with_statistics()
        net._ddp_params_and_buffers_to_ignore = ["0.bias"]
        model, _ = run.wrap(net)
        seen = [getattr(model, name) for name in names]
        for context in (torch.no_grad, model.no_sync, torch.enable_grad):
            with context():
                loss = run.loss(model)
            seen.append(model.require_forward_param_sync)
        loss.backward()
        return seen

    assert seen_by(Run(kv)) == seen_by(Run())
    for name in ("reducer", "logger"):
        with pytest.raises(AttributeError, match=rf"'{name}'.*has no reducer.*kv\.stats"):
            getattr(Run(kv).wrap(mlp())[0], name)


def test_a_script_may_skip_the_copy_of_the_buffers(kv):
    def script(run):
        model, optimizer = run.wrap(with_statistics())
        run.step(model, optimizer)
        model.require_forward_param_sync = False
        return run.train(model, optimizer, steps=1)

    agrees_with_ddp(kv, script, atol=1e-5)


TRANSFORMS = {
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (x,)),
    "jacfwd": lambda model, x: torch.func.jacfwd(model)(x),
    "vmap": lambda model, x: torch.vmap(model)(x[None]),
    "grad": lambda model, x: torch.func.grad(lambda x: model(x).sum())(x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_function_transform_of_a_model_with_a_buffer(kv, name):
    run = Run(kv)
    model, optimizer = run.wrap(net := with_statistics())
    for _ in range(2):
        found = TRANSFORMS[name](model.eval(), x := torch.randn(2, 8))
        torch.testing.assert_close(found, TRANSFORMS[name](copy.deepcopy(net), x))
        run.step(model.train(), optimizer)
    assert_same_on_all_ranks(net.parameters())


@pytest.mark.parametrize("batches", [(1, 3), (3, 0), (2, 2)], ids=str)
@pytest.mark.parametrize("how", ["Join", "join"])
def test_uneven_batches_with_buffers(kv, batches, how):
    def script(run):
        net = nn.Sequential(mlp(), nn.BatchNorm1d(8, eps=0.1))
        model, optimizer = run.wrap(net, torch.optim.SGD(net.parameters(), 0.1))
        for _ in range(2):
            with Join([model]) if how == "Join" else model.join():
                run.train(model, optimizer, batches[run.rank])
        return model.state_dict()

    agrees_with_ddp(kv, script, atol=1e-5)


def test_torchs_join_can_throw_or_be_off(kv):
    run = Run(kv)
    model, optimizer = run.wrap(mlp())
    with Join([model], enable=False):
        run.train(model, optimizer)
    with pytest.raises(RuntimeError, match="exhausted"), Join([model], throw_on_early_termination=True):
        run.train(model, optimizer, 1 + run.rank)


def test_wrapped_again_by_a_framework_it_says_what_to_use(kv):
    outer = nn.parallel.DistributedDataParallel(kvstore.DistributedDataParallel(mlp(), kv))
    with pytest.raises(RuntimeError, match=r"their versions in kvstore\.integrations"):
        outer(torch.ones(2, 8))


class Batch(collections.UserDict):
    pass


class Takes(nn.Linear):
    def forward(self, *inputs, **options):
        return inputs, options


def test_inputs_are_moved_as_ddp_moves_them(kv):
    model = kvstore.DistributedDataParallel(Takes(1, 1), kv, device_ids=["cpu"])
    packed = pack_sequence([torch.ones(3, 2), torch.ones(1, 2)])
    (moved, batch), options = model(packed, Batch(x=torch.ones(1)), sizes=(1, 2))
    assert (type(moved), moved.batch_sizes.tolist()) == (PackedSequence, [2, 1, 1])
    assert (type(batch), options) == (Batch, {"sizes": (1, 2)})
    assert model() == ((), {})


@pytest.mark.parametrize("place", ["inside", "outside"])
def test_a_compiled_models_gradients_leave_bucket_by_bucket(kv, place):
    class Wide(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(*(nn.Linear(600, 600) for _ in range(3)))

        def forward(self, x):
            return self.layers(x).tanh()

    def backward_compiler(graph, _):
        def run(*inputs):
            sent_before.append(len(spy.gradients()))
            return graph(*inputs)

        return make_boxed_func(run)

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph), bw_compiler=backward_compiler)
    spy, sent_before = Spy(kv.scope(place)), []
    net = torch.compile(Wide(), backend=backend) if place == "inside" else Wide()
    model = kvstore.DistributedDataParallel(net, spy, bucket_cap_mb=1)
    model = torch.compile(model, backend=backend) if place == "outside" else model
    for _ in range(2):
        spy.calls.clear()
        sent_before.clear()
        model(torch.ones(2, 600)).sum().backward()
    assert len(sent_before) == 3
    assert sent_before[0] < sent_before[1] < sent_before[2]


@pytest.mark.parametrize("lazy", [True, False])
def test_compiled_autograd(kv, lazy):
    def script(run):
        torch.compiler.reset()
        model, optimizer = run.wrap(mlp())
        for _ in range(3):
            optimizer.zero_grad()
            loss = run.loss(model)
            if run.ours:
                with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
                    loss.backward()
            else:
                loss.backward()
            optimizer.step()
        return model.state_dict()

    agrees_with_ddp(kv, script, lazy=lazy)
