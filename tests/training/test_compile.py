"""`torch.compile`, wherever it is applied. Compiled code reads parameters without telling Python."""

import pytest
import torch

from tests.training.harness import agrees_with_ddp, mlp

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


@pytest.mark.slow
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
