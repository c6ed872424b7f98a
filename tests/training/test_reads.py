"""Whatever reads a parameter, a gradient or optimizer state sees what it would see under DDP.

Rank 1's gradients are late, so on rank 0 each read comes while the update is still pending.
"""

import copy
import io
import pickle
import threading

import pytest
import torch
from torch import nn
from torch.nn.functional import linear
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.flop_counter import FlopCounterMode

from kvstore.training import lazy
from tests.training.harness import Run, adamw, agrees_with_ddp, logged, mlp, rank_0_first


def saved_and_loaded(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def on_another_thread(net):
    seen = []
    thread = threading.Thread(target=lambda: seen.append(net[2].weight.clone()))
    thread.start()
    thread.join()
    return seen


def inside(context):
    def read(net):
        with context():
            return net(torch.ones(2, 8)).float()

    return read


def counting_flops(net):
    with FlopCounterMode(display=False) as counter:
        return net(torch.ones(2, 8)), counter.get_total_flops()


READS = {
    "state_dict": lambda net: net.state_dict(),
    "torch.save": lambda net: saved_and_loaded(net).state_dict(),
    "pickle of a parameter": lambda net: pickle.loads(pickle.dumps(net[0].weight)),
    "deepcopy": lambda net: copy.deepcopy(net).state_dict(),
    "data": lambda net: net[2].weight.data,
    "numpy": lambda net: net[2].weight.detach().numpy(),
    "tolist": lambda net: net[0].bias.tolist(),
    "index": lambda net: net[0].weight[1],
    "keyword": lambda net: linear(torch.ones(8), weight=net[0].weight),
    "list": lambda net: torch.cat([net[0].bias, net[4].bias]),
    "foreach": lambda net: torch._foreach_norm(list(net.parameters())),
    "new parameter": lambda net: nn.Parameter(net[0].weight),
    "write": lambda net: nn.init.constant_(net[0].weight, 0.1),
    "gradient": lambda net: [parameter.grad for parameter in net.parameters()],
    "thread": on_another_thread,
    "autocast": inside(lambda: torch.autocast("cpu")),
    "inference mode": inside(torch.inference_mode),
    "dispatch mode": counting_flops,
    "vmap": lambda net: torch.vmap(net)(torch.ones(2, 8)),
    "func.grad": lambda net: torch.func.grad(lambda x: net(x).sum())(torch.ones(8)),
}


def frozen_copy(seen):
    return torch.utils._pytree.tree_map(lambda leaf: torch.as_tensor(leaf).detach().clone(), seen)


@pytest.mark.parametrize("read", READS)
def test_a_read_after_step_sees_the_update(kv, read):
    def script(run):
        net = mlp()
        model, optimizer = run.wrap(net, adamw(net.parameters()))
        seen = []
        for _ in range(3):
            run.step(model, optimizer)
            seen.append(frozen_copy(READS[read](net)))
        return seen, model.state_dict()

    agrees_with_ddp(kv, script)


@pytest.mark.parametrize("through", ["wrapper", "inner optimizer", "deepcopy", "inner deepcopy"])
def test_optimizer_state_is_up_to_date(kv, through):
    def script(run):
        net = mlp()
        inner = adamw(net.parameters())
        model, optimizer = run.wrap(net, inner)
        seen = []
        for _ in range(3):
            run.step(model, optimizer)
            source = inner if "inner" in through else optimizer
            source = copy.deepcopy(source) if "deepcopy" in through else source
            seen.append(source.state[source.param_groups[0]["params"][2]]["exp_avg"].clone())
        assert inner.__class__ is torch.optim.AdamW
        return seen

    agrees_with_ddp(kv, script)


def test_gradients_read_for_logging_are_the_means(kv):
    def script(run):
        model, optimizer = run.wrap(mlp())
        norms = []
        for _ in range(3):
            optimizer.zero_grad()
            run.backward(run.loss(model))
            norms.append(model.module[4].weight.grad.norm())
            optimizer.step()
            norms.append(model.module[0].weight.grad.norm())
        return norms, model.state_dict()

    agrees_with_ddp(kv, script)


def test_a_hook_on_a_parameter_sees_the_local_gradient(kv):
    def script(run):
        model, optimizer = run.wrap(mlp())
        seen = []
        model.module[2].weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
        return seen, run.train(model, optimizer)

    agrees_with_ddp(kv, script)


@pytest.mark.parametrize("kept", ["model state", "optimizer state", "view", "gradient", "script"])
@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*deprecated")
def test_an_alias_taken_earlier_stays_current(kv, kept):
    def script(run):
        net = mlp()
        model, optimizer = run.wrap(net)
        run.step(model, optimizer)
        if kept == "script":
            net.state_dict()
        alias = {
            "model state": model.state_dict,
            "optimizer state": lambda: optimizer.state_dict()["state"],
            "view": lambda: net[2].weight.detach()[3],
            "gradient": lambda: net[2].weight.grad,
            "script": lambda: torch.jit.script(net),
        }[kept]()
        seen = []
        for _ in range(2):
            optimizer.zero_grad(set_to_none=False)
            run.backward(run.loss(model))
            optimizer.step()
            seen.append(frozen_copy(alias(torch.ones(8)) if kept == "script" else alias))
        return seen

    agrees_with_ddp(kv, script)


@pytest.mark.parametrize("of", ["module", "wrapper"])
def test_a_moving_average_follows_the_updates(kv, of):
    def script(run):
        model, optimizer = run.wrap(mlp())
        source = model.module if of == "module" else model
        average = AveragedModel(source, multi_avg_fn=get_ema_multi_avg_fn(0.5))
        for _ in range(3):
            run.step(model, optimizer)
            average.update_parameters(source)
        with torch.no_grad():
            return average.state_dict(), average(torch.ones(8))

    agrees_with_ddp(kv, script)


def test_a_deepcopy_of_the_wrapper_trains_on_its_own(kv):
    def script(run):
        model, optimizer = run.wrap(mlp())
        run.step(model, optimizer)
        twin, twin_optimizer = copy.deepcopy((model, optimizer))
        assert all(type(parameter) is nn.Parameter for parameter in twin.parameters())
        return run.train(twin, twin_optimizer), run.train(model, optimizer)

    agrees_with_ddp(kv, script)


def test_rank_0_evaluates_copies_and_saves_alone(kv):
    run = Run(kv)
    model, optimizer = run.wrap(nn.Sequential(mlp(), nn.BatchNorm1d(8)))
    for _ in range(2):
        run.step(model, optimizer)
    with rank_0_first():
        with torch.no_grad():
            outputs = model.eval()(torch.ones(2, 8)), copy.deepcopy(model)(torch.ones(2, 8))
        saved = saved_and_loaded(model.state_dict())
    mine = [output.tolist() for output in outputs], {name: value.tolist() for name, value in saved.items()}
    assert kv.broadcast_object(mine[0]) == mine[0]
    assert kv.broadcast_object(mine[1]) == mine[1]


class ReadInCpp(torch.autograd.Function):
    """Reads its weight as a C++ extension does, with no call of `__torch_function__`."""

    @staticmethod
    def forward(ctx, x, weight):
        with torch._C.DisableTorchFunctionSubclass():
            return x + weight

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.sum(0)


class WithExtension(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.body = nn.Parameter(torch.zeros(8)), mlp()
        self.through_extension = True

    def forward(self, x):
        return self.body(ReadInCpp.apply(x, self.shift) if self.through_extension else x + self.shift)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*deprecated")
def test_a_scripted_models_reads_are_found_out(kv):
    def script(run):
        return run.train(*run.wrap(torch.jit.script(nn.Sequential(mlp(), nn.BatchNorm1d(8)))))

    with logged() as messages:
        agrees_with_ddp(kv, script)
    assert any("read outside Python" in message for message in messages)


def test_an_extension_waits_for_its_parameters_even_from_mid_run(kv):
    def script(run):
        net = WithExtension()
        net.body, net.through_extension = nn.Identity(), False
        model, optimizer = run.wrap(net)
        run.step(model, optimizer)
        net.through_extension = True
        return run.train(model, optimizer)

    with logged() as messages:
        agrees_with_ddp(kv, script)
    assert not messages


def test_a_read_by_address_that_began_in_mid_run_is_an_error(kv):
    run = Run(kv)
    net = WithExtension()
    net.body = nn.Identity()
    model, optimizer = run.wrap(net)
    run.step(model, optimizer)
    model.synchronize()

    def unseen(x):
        with lazy.unguarded():
            return x + net.shift

    net.forward = unseen
    with rank_0_first():
        run.step(model, optimizer)
        with model.no_sync():
            loss = run.loss(model)
    if run.rank == 0:
        with pytest.raises(RuntimeError, match="'shift' got a gradient from values older"):
            loss.backward()
