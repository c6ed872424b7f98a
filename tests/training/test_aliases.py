"""The reference counts that `aliases` relies on, pinned in both directions. No store is involved."""

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.functional import linear

from kvstore.training.lazy import aliases


def test_a_parameter_has_an_alias_only_while_one_lives():
    layer = nn.Linear(2, 2)
    accumulator = get_gradient_edge(layer.weight).node
    loss = layer(torch.ones(2, 2, requires_grad=True)).sum()
    loss.backward()
    assert not aliases.parameter_has_alias(layer.weight)
    kept = layer.state_dict()
    assert aliases.parameter_has_alias(layer.weight)
    del kept
    assert not aliases.parameter_has_alias(layer.weight)
    assert accumulator.variable is layer.weight


@pytest.mark.parametrize(
    ("use", "needed"),
    [
        (lambda x, p: x * p, False),
        (lambda x, p: linear(x[0], p), False),
        (lambda x, p: x + p[None], True),
        (lambda x, p: x.view(4) + p.view(4), True),
    ],
)
def test_whether_backward_still_needs_a_gradient(use, needed):
    parameter, found = nn.Parameter(torch.ones(2, 2)), []
    accumulator = get_gradient_edge(parameter).node
    accumulator.register_hook(
        lambda _, incoming: found.append(aliases.backward_still_needs(parameter.grad, *incoming))
    )
    use(torch.ones(1, 2, 2, requires_grad=True).exp(), parameter).square().sum().backward()
    assert found == [needed]


def test_a_gradient_is_kept_only_while_the_script_holds_it():
    parameter = nn.Parameter(torch.ones(2))
    parameter.square().sum().backward()

    def is_kept():
        gradient = parameter.grad
        return aliases.gradient_has_alias(gradient)

    assert not is_kept()
    held = [parameter.grad]
    assert is_kept()
    held[0] = parameter.grad[:1]
    assert is_kept()
    held.clear()
    assert not is_kept()
