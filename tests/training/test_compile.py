"""`torch.compile`, wherever it is applied. Compiled code reads parameters without telling Python."""

import contextlib
import copy
import ctypes

import pytest
import torch

from tests.integrations.setting import as_under_torchrun
from tests.training.harness import Run, agrees_with_ddp, is_pending, logged, mlp, rank_0_first

PLACES = ["inside", "outside", "in place", "one layer", "inner module", "whole step", "optimizer"]


class Net(torch.nn.Sequential):
    """`Module.compile()` skips torch's own classes."""

    def forward(self, x):
        for layer in self:
            x = layer(x)
        return x


def trained(run, place, backend):
    torch.compiler.reset()
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    def compiled(thing, where):
        return torch.compile(thing, backend=counting) if run.ours and place == where else thing

    net = Net(*mlp())
    net[2] = compiled(net[2], "one layer")
    if run.ours and place == "in place":
        net.compile(backend=counting)
    model, optimizer = run.wrap(compiled(net, "inside"))
    called = (
        compiled(net, "inner module") if run.ours and place == "inner module" else compiled(model, "outside")
    )
    step, update = compiled(run.step, "whole step"), compiled(lambda: optimizer.step(), "optimizer")
    for number in range(6):
        if number == 2:
            graphs_at_first = len(graphs)
        if place == "optimizer":
            optimizer.zero_grad()
            run.backward(run.loss(called))
            update()
        else:
            step(called, optimizer)
    # Behind the wrapper's back, it takes two more compilations to learn that the model is compiled.
    assert len(graphs) <= (3 if place == "inner module" else graphs_at_first)
    assert graphs or not run.ours or place == "optimizer"
    return [parameter.detach() for parameter in net.parameters()]


@pytest.mark.parametrize("place", PLACES)
def test_compiled_training_agrees_with_ddp(kv, place):
    agrees_with_ddp(kv, lambda run: trained(run, place, "aot_eager"))


@pytest.mark.parametrize("place", ["outside", "inner module"])
def test_compiled_training_with_the_optimizer_on_the_servers(kv, place):
    agrees_with_ddp(kv, lambda run: trained(run, place, "aot_eager"), on_servers=True)


@pytest.mark.parametrize("place", ["inside", "outside", "inner module"])
def test_inductor_agrees_with_ddp(kv, place):
    agrees_with_ddp(kv, lambda run: trained(run, place, "inductor"), atol=1e-5)


def opaque(graph, inputs):
    """A backend whose reads are as invisible as those of generated kernels."""

    def run(*arguments):
        with torch._C.DisableTorchFunctionSubclass():
            return graph(*arguments)

    return run


def test_a_model_compiled_for_evaluation_sees_each_update(kv):
    def script(run):
        torch.compiler.reset()
        model, optimizer = run.wrap(mlp())
        evaluate = torch.compile(model.module, backend=opaque) if run.ours else model.module
        seen = []
        for _ in range(3):
            run.step(model, optimizer)
            run.step(model, optimizer)
            with torch.no_grad():
                seen.append(evaluate(torch.ones(8)))
        return seen

    agrees_with_ddp(kv, script)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = torch.nn.Linear(8, 16), torch.nn.Linear(16, 8)
        self.function = two_layers

    def forward(self, x):
        return x + self.function(x, *self.inner.parameters(), *self.outer.parameters())


def two_layers(x, first, first_bias, second, second_bias):
    return (x @ first.T + first_bias).tanh() @ second.T + second_bias


class ByAddress(torch.autograd.Function):
    """As a Triton or C++ kernel does, it reads the weights through their address."""

    @staticmethod
    def forward(ctx, x, bias):
        return x + torch.tensor((ctypes.c_float * 8).from_address(bias.data_ptr()))

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.sum(0)


def compile_blocks(net, how, backend):
    for place, block in enumerate(net):
        if how == "module":
            net[place] = torch.compile(block, backend=backend, fullgraph=True)
        elif how == "in place":
            block.compile(backend=backend, fullgraph=True)
        elif how == "forward":
            block.forward = torch.compile(block.forward, backend=backend, fullgraph=True)
        elif how == "function":
            block.function = torch.compile(two_layers, backend=backend, fullgraph=True)
        else:
            block.function = lambda x, a, b, c, d: ByAddress.apply(two_layers(x, a, b, c, 0), d)


@pytest.mark.parametrize("how", ["module", "in place", "forward", "function", "kernel"])
@pytest.mark.parametrize("after_wrapping", [False, True])
def test_a_compiled_block_or_a_kernel_waits_in_the_next_forward_pass(kv, how, after_wrapping):
    def script(run):
        torch.compiler.reset()
        graphs, seen = [], []

        def backend(graph, inputs):
            graphs.append(graph)
            return opaque(graph, inputs)

        net = Net(*(Block() for _ in range(10)))
        if run.ours and not after_wrapping:
            compile_blocks(net, how, backend)
        model, optimizer = run.wrap(net)
        if run.ours and after_wrapping:
            compile_blocks(net, how, backend)
        for step in range(8):
            loss = model(torch.randn(4 + (step > 1), 8)).square().mean() / 10
            # With rank 1 held back, rank 0 would hang here if it waited for a gradient.
            with rank_0_first() if run.ours else contextlib.nullcontext():
                loss.backward()
                del loss
                optimizer.step()
                optimizer.zero_grad()
                assert not run.ours or run.rank or all(map(is_pending, net.parameters()))
            if step % 3 == 2:
                with torch.no_grad():
                    seen.append(net(torch.ones(4, 8)))
        # For the first block and the others, each at two sizes and in evaluation.
        assert len(graphs) <= 5
        return seen, [parameter.detach() for parameter in net.parameters()]

    with logged() as messages:
        agrees_with_ddp(kv, script, atol=1e-5)
    assert not messages


def test_a_model_with_compiled_blocks_can_be_copied(kv):
    run = Run(kv)
    net = Net(Block(), Block())
    compile_blocks(net, "in place", opaque)
    run.step(*(_wrapped := run.wrap(net)))
    torch.testing.assert_close(copy.deepcopy(net)(torch.ones(4, 8)), net(torch.ones(4, 8)))


@pytest.mark.parametrize("place", ["inside", "outside", "with a graph break"])
def test_each_part_of_a_compiled_model_waits_for_its_own_parameters(kv, place):
    class Deep(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.middle, self.last = (torch.nn.Linear(512, 512) for _ in range(3))

        def forward(self, x):
            x = self.middle(self.first(x).tanh())
            if place == "with a graph break":
                torch._dynamo.graph_break()
            return self.last(x.tanh())

    def script(run):
        torch.compiler.reset()
        net, graphs, pending = Deep(), [], []

        def backend(graph, inputs):
            graphs.append(graph)
            compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

            def part(*arguments):
                pending.append([is_pending(layer.weight) for layer in net.children()])
                return compiled(*arguments)

            return part

        inside = run.ours and place != "outside"
        model, optimizer = run.wrap(torch.compile(net, backend=backend) if inside else net)
        called = torch.compile(model, backend=backend) if run.ours and not inside else model
        for _ in range(6):
            pending.clear()
            called(torch.randn(4, 512)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        if run.ours:
            assert len(graphs) == 3
            assert pending == [[True, True, True], [False, True, True], [False, False, True]]
        return dict(net.state_dict())

    # An update is then applied only if something waits for it.
    with logged() as messages, as_under_torchrun():
        agrees_with_ddp(kv, script)
    assert not messages


def test_compiled_code_still_notices_that_a_parameter_was_frozen(kv):
    def script(run):
        torch.compiler.reset()
        net = Net(*mlp())
        model, optimizer = run.wrap(
            torch.compile(net, backend="aot_eager") if run.ours else net, find_unused_parameters=True
        )
        run.train(model, optimizer)
        net[2].requires_grad_(False)
        run.train(model, optimizer)
        return dict(net.state_dict())

    agrees_with_ddp(kv, script)
