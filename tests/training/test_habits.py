"""Each habit by itself, where it is most likely to go wrong: just after a step whose gradients are late."""

import dataclasses
import warnings

import pytest
import torch
from torch import nn

from tests.training import habits
from tests.training.harness import Run, adamw, agrees_with_ddp, logged, mlp, rank_0_first, with_statistics

MODES = pytest.mark.parametrize("on_servers", [False, True], ids=["on the workers", "on the servers"])


def after_each_step(habit, make_optimizer=adamw, keep=lambda _: None):
    def script(run):
        net = with_statistics()
        this = habits.Script(run, net, *run.wrap(net, make_optimizer(net.parameters())), [])
        seen = []
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for _ in range(3):
                run.step(this.model, this.optimizer)
                seen.append(habits.snapshot([this.kept, habit(this)]))
                this.kept = this.kept or [keep(this)]
        run.step(this.model, this.optimizer)
        return seen, dict(this.model.state_dict())

    return script


@MODES
@pytest.mark.parametrize("name", habits.READS | habits.SLOW_READS)
def test_a_read_is_current(kv, name, on_servers):
    read = (habits.READS | habits.SLOW_READS)[name]
    agrees_with_ddp(kv, after_each_step(read), atol=2e-5, on_servers=on_servers)


@MODES
@pytest.mark.parametrize("name", habits.WRITES)
def test_a_write_stands(kv, name, on_servers):
    def write(script):
        habits.WRITES[name](script)

    optimizer = (lambda parameters: torch.optim.SGD(parameters, 0.1)) if name == "momentum" else adamw
    agrees_with_ddp(kv, after_each_step(write, optimizer), atol=2e-5, on_servers=on_servers)


@pytest.mark.parametrize("name", habits.KEEPS | habits.KEEPS_OF_STATE)
def test_what_is_kept_stays_current(kv, name):
    agrees_with_ddp(
        kv, after_each_step(lambda _: None, keep=(habits.KEEPS | habits.KEEPS_OF_STATE)[name]), atol=2e-5
    )


@MODES
def test_a_kept_optimizer_state_stays_current(kv, on_servers):
    def script(run):
        model, optimizer = run.wrap(net := mlp())
        state, seen = optimizer.state, []
        for _ in range(3):
            run.step(model, optimizer)
            seen.append(
                next(iter(state.values()))["momentum_buffer"].numel()
                and state[net[0].bias]["momentum_buffer"].clone()
            )
        return seen

    agrees_with_ddp(kv, script, on_servers=on_servers)


@MODES
@pytest.mark.parametrize("name", ["trace", "script", "optimizer state"])
def test_rank_0_reads_alone(kv, name, on_servers):
    def read(script):
        return (habits.READS | habits.SLOW_READS)[name](script) if script.run.rank == 0 else None

    agrees_with_ddp(kv, after_each_step(read), atol=2e-5, on_servers=on_servers)


def test_rank_0s_buffers_reach_an_evaluation(kv):
    def write_and_evaluate(script):
        habits.WRITES["buffers on rank 0"](script)
        return habits.READS["evaluation"](script)

    agrees_with_ddp(kv, after_each_step(write_and_evaluate), atol=2e-5)


@pytest.mark.parametrize("training", [False, True])
def test_rank_0_calls_the_model_alone_with_gradients_on(kv, training):
    run = Run(kv)
    model, optimizer = run.wrap(net := with_statistics())
    entered_with = []
    net.register_forward_pre_hook(lambda *_: entered_with.append(net[2].running_mean.tolist()))
    run.step(model, optimizer)
    with rank_0_first():
        for _ in range(3 * (run.rank == 0)):
            model.train(training)(torch.randn(4, 8))
    for _ in range(2):
        run.step(model.train(), optimizer)
    assert kv.broadcast_object(entered_with[-1]) == entered_with[-1]


def test_backward_passes_outside_no_sync_stay_local_if_their_forward_passes_were_inside(kv):
    def script(run):
        model, _ = run.wrap(mlp())
        with model.no_sync():
            losses = [run.loss(model), run.loss(model)]
        for loss in losses:
            loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    agrees_with_ddp(kv, script)


@dataclasses.dataclass
class Output:
    value: torch.Tensor


class Box:
    def __init__(self, value):
        self.value = value


class Boxed(nn.Module):
    def __init__(self, box):
        super().__init__()
        self.body, self.box = mlp(), box

    def forward(self, x, through):
        return self.box({"body": self.body, "nothing": torch.sin, "itself": lambda x: x}[through](x))


@pytest.mark.parametrize("box", [Output, Box])
@pytest.mark.parametrize("through", ["nothing", "itself"])
def test_a_rank_whose_forward_pass_uses_no_parameter_counts_as_zeros(kv, box, through):
    run = Run(kv)
    model, _ = run.wrap(net := Boxed(box))
    x = torch.ones(2, 8, requires_grad=True)
    (alone,) = torch.autograd.grad(net.body(x).sum(), net.body[0].weight)
    model(x, through if run.rank else "body").value.sum().backward()
    torch.testing.assert_close(net.body[0].weight.grad, alone / 2)


def test_weights_that_share_one_buffer_keep_their_overlap(kv):
    def script(run):
        net = mlp()
        nn.utils.vector_to_parameters(
            nn.utils.parameters_to_vector(net.parameters()).detach(), net.parameters()
        )
        model, optimizer = run.wrap(net)
        run.step(model, optimizer)
        model.state_dict()
        if run.ours:
            with rank_0_first():
                run.step(model, optimizer)
        else:
            run.step(model, optimizer)
        whole_buffer = torch.zeros(0).set_(net[0].weight.untyped_storage()).clone()
        return whole_buffer, run.train(model, optimizer)

    with logged() as messages:
        agrees_with_ddp(kv, script)
    assert not messages
