"""Tensors that are not in row-major order, through saves, loads and a newcomer's entry.

A fused optimizer walks a parameter and its state as flat memory, so the two must have the same layout.
"""

import pytest
import torch
from torch import nn

import kvstore
from tests.state.checkpoint.helpers import Box
from tests.state.elastic.helpers import die, replaced

LAST, FIRST = torch.channels_last, torch.contiguous_format


def network(memory_format):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 2, 1), nn.Flatten(), nn.Linear(8, 5))
    if memory_format is LAST:
        net[3].weight.data = net[3].weight.data.T.contiguous().T
    return net.to(memory_format=memory_format)


def adamw(net):
    return torch.optim.AdamW(net.parameters(), 0.01, eps=1e-3, fused=True)


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(step))).sin().sum().backward()
        optimizer.step(*[2] * isinstance(optimizer, kvstore.distributed.DistributedLearner))


def assert_trained(parameters, steps):
    train(expected := network(FIRST), adamw(expected), range(steps))
    torch.testing.assert_close(list(parameters), list(expected.parameters()), rtol=0, atol=1e-5)


class Hiding:
    """A script's own state, with an optimizer somewhere inside."""

    def __init__(self, optimizer):
        self.state_dict, self.load_state_dict = optimizer.state_dict, optimizer.load_state_dict


def build(kv, how, memory_format):
    net = network(memory_format)
    if how == "learner":
        communicator = kvstore.distributed.Communicator(kv)
        return net, kvstore.distributed.data_parallel_distributed_learner(
            adamw(net), communicator=communicator
        )
    model = kvstore.DistributedDataParallel(net, kv)
    if how in ("wrapped", "on servers"):
        return model, kvstore.DistributedOptimizer(adamw(net), model, how == "on servers")
    optimizer = adamw(net)
    kv.register_state("optimizer", Hiding(optimizer) if how == "hidden" else optimizer)
    return model, optimizer


@pytest.mark.parametrize(
    ("how", "before", "after"),
    [
        ("hidden", LAST, LAST),
        *(
            (how, *formats)
            for how in ("plain", "wrapped", "on servers", "learner")
            for formats in [(LAST, LAST), (FIRST, LAST), (LAST, FIRST)]
        ),
    ],
    ids=str,
)
def test_a_fused_optimizer_resumes_whatever_the_layouts(tmp_path, how, before, after):
    with kvstore.create("local") as kv:
        train(*(saved := build(kv, how, before)), range(3))
        kv.save_checkpoint(tmp_path)
        del saved
    with kvstore.create("local") as kv:
        model, optimizer = build(kv, how, after)
        kv.load_checkpoint(tmp_path)
        train(model, optimizer, range(3, 7))
        assert_trained(model.parameters(), 7)


def test_a_load_that_is_refused_puts_the_state_back_in_its_layout(tmp_path):
    with kvstore.create("local") as kv:
        model, optimizer = build(kv, "hidden", LAST)
        kv.register_state("last", nn.Linear(1, 1))
        kv.save_checkpoint(tmp_path)
        train(model, optimizer, range(3))
        kv.register_state("last", nn.Linear(1, 2))
        with pytest.raises(kvstore.Mismatch, match="size mismatch"):
            kv.load_checkpoint(tmp_path)
        train(model, optimizer, range(3, 7))
        assert_trained(model.parameters(), 7)


def test_a_newcomer_gets_the_state_in_its_layout():
    def body(kv, door):
        model, optimizer = build(kv, "wrapped", LAST)
        kv.enter()
        while kv.step < 8:
            if (kv.step, kv.rank) == (1, 1):
                die()
            if kv.step == 3:
                door.wait()
            train(model, optimizer, [kv.step])
        return [nn.Parameter(one.detach().clone()) for one in model.parameters()]

    for parameters in replaced(body, workers=2, servers=1):
        assert_trained(parameters, 8)


def test_tensors_keep_the_order_of_their_dimensions_and_stay_tied(tmp_path):
    block = torch.arange(48.0).view(2, 3, 4, 2)
    images = block.contiguous(memory_format=LAST)
    views = [images, images, block.permute(2, 0, 3, 1), block[0, 0].T, images[:, :, ::2], block[:, :1]]
    views += [torch.ones(2, 3, 1, 1).to(memory_format=LAST), images.bfloat16(), images.to(torch.float8_e5m2)]
    with kvstore.create("local") as kv:
        kv.register_state("box", box := Box(views))
        kv.save_checkpoint(tmp_path, views)
        kv.publish("model", {"views": views})
        for found in (kv.load_checkpoint(tmp_path), box.value, kv.fetch("model")[1]["views"]):
            assert [one.tolist() for one in found] == [one.tolist() for one in views]
            assert [one.stride() for one in found] == [one.clone().stride() for one in views]
            assert found[0].data_ptr() == found[1].data_ptr() != images.data_ptr()
