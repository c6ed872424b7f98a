"""MXNet's training helpers, and that training through the store is training on the whole batch."""

import pytest
import torch

import kvstore
from kvstore.model import initialize_kvstore, update_params, update_params_on_kvstore
from tests.tensors import full, same, triangle

COUNT, DEVICES = 40, 2
NAMES = [f"p{index}" for index in range(COUNT)]
TRAINED = [index for index in range(COUNT) if index % 7 not in (0, 3)]


def parameters():
    return [[full(-1, index + 1) for _ in range(DEVICES)] for index in range(COUNT)]


def gradients(factor):
    """Over the devices, those of entry i add up to 3 · factor · i."""
    return [
        [full(factor * index * (device + 1), index + 1) for device in range(DEVICES)]
        if index in TRAINED
        else [None] * (index % 7 and DEVICES)
        for index in range(COUNT)
    ]


def initial(offset=0):
    return {name: full(100 + index + offset, index + 1) for index, name in enumerate(NAMES)}


class Recorder:
    """Stands in for a store and its handles, and notes their calls."""

    def __init__(self):
        self.events = []

    def push(self, keys, _, priorities, async_op):
        self.events += [("push", *pair) for pair in zip(keys, priorities, strict=True)]
        return self

    def pull(self, keys, _, priorities, async_op):
        self.events += [("pull", *pair) for pair in zip(keys, priorities, strict=True)]
        return self

    def wait(self):
        self.events.append("wait")


@pytest.mark.parametrize("update_on_kvstore", [False, True])
def test_initialize_pulls_only_if_asked(kv, update_on_kvstore):
    params = parameters()
    params[5], params[6] = [], [None, None]
    initialize_kvstore(kv, params, initial(kv.rank), NAMES, update_on_kvstore)
    for index in set(range(COUNT)) - {5, 6}:
        same(kv.pull(NAMES[index]), 100 + index)
        for param in params[index]:
            same(param, 100 + index if update_on_kvstore else -1)
    with pytest.raises(kvstore.UnknownKey):
        kv.pull("p5")


@pytest.mark.parametrize("names", [NAMES, None], ids=["names", "indices"])
def test_update_params_sums_into_the_gradients_and_updates_each_once(kv, names):
    params, grads, calls = parameters(), gradients(kv.rank + 1), []
    update_params(params, grads, lambda *call: calls.append((*call, call[1].clone())), DEVICES, kv, names)
    assert [call[0] for call in calls] == [i * DEVICES + device for i in TRAINED for device in range(DEVICES)]
    for number, grad, weight, seen in calls:
        index, device = divmod(number, DEVICES)
        assert grad is grads[index][device]
        assert weight is params[index][device]
        same(seen, 3 * index * triangle(kv))
        same(weight, -1)


def test_update_params_without_a_store_leaves_the_gradients():
    seen = {}
    update_params(parameters(), gradients(1), lambda number, grad, _: seen.update({number: grad[0]}), DEVICES)
    assert seen == {i * DEVICES + device: i * (device + 1) for i in TRAINED for device in range(DEVICES)}


@pytest.mark.parametrize("aggregation_size", [None, 16])
def test_update_params_on_kvstore_pulls_into_the_weights(kv, aggregation_size):
    params, grads = parameters(), gradients(kv.rank + 1)
    initialize_kvstore(kv, params, initial(), NAMES, True)
    update_params_on_kvstore(params, grads, kv, NAMES, aggregation_size)
    for index in range(COUNT):
        for param in params[index]:
            same(param, 3 * index * triangle(kv) if index in TRAINED else 100 + index)
    same([grads[index] for index in TRAINED], [gradients(kv.rank + 1)[index] for index in TRAINED])


@pytest.mark.parametrize(("argument", "variable"), [(None, ""), (16, "3"), (None, " 16 ")])
def test_priorities_follow_the_index_or_the_batch(monkeypatch, argument, variable):
    monkeypatch.setenv("MXNET_UPDATE_AGGREGATION_SIZE", variable)
    store = Recorder()
    update_params_on_kvstore(parameters(), gradients(1), store, NAMES, argument)
    priorities = [0] * 16 + [-16] * (len(TRAINED) - 16) if variable else [-index for index in TRAINED]
    before_any_wait = store.events[: store.events.index("wait")]
    for verb in ("push", "pull"):
        issued = [event[1:] for event in before_any_wait if event[0] == verb]
        assert issued == [(NAMES[index], one) for index, one in zip(TRAINED, priorities, strict=True)]


def test_lists_that_do_not_fit_are_refused():
    with kvstore.create("local") as kv:
        with pytest.raises(kvstore.Mismatch, match="40 entries, but param_names has 39"):
            initialize_kvstore(kv, parameters(), initial(), NAMES[1:], True)
        with pytest.raises(kvstore.Mismatch, match="no value for 'p0'"):
            initialize_kvstore(kv, parameters(), {}, NAMES, True)
        with pytest.raises(kvstore.Mismatch, match="num_device=1"):
            update_params(parameters(), gradients(1), print, 1, kv)
        with pytest.raises(kvstore.Mismatch, match="aggregation size"):
            update_params_on_kvstore(parameters(), gradients(1), kv, NAMES, 0)


def test_workers_on_parts_of_a_batch_end_as_one_process_on_all_of_it(kv):
    def train(part, exchange):
        torch.manual_seed(0)
        net = torch.nn.Sequential(
            torch.nn.Linear(100, 300), torch.nn.Tanh(), torch.nn.Linear(300, 4)
        ).double()
        for _ in range(10):
            inputs, labels = torch.randn(20, 100).double()[part], torch.randint(4, (20,))[part]
            net.zero_grad()
            torch.nn.functional.cross_entropy(net(inputs), labels).backward()
            exchange([parameter.grad for parameter in net.parameters()], len(inputs))
            for parameter in net.parameters():
                parameter.data -= 0.5 * parameter.grad
        return torch.nn.utils.parameters_to_vector(net.parameters())

    def average(grads, samples):
        kv.pushpull(range(4), grads, priority=range(0, -4, -1), op="mean", weight=samples)

    # Three workers get parts of different sizes.
    distributed = train(slice(kv.rank, None, kv.num_workers), average)
    assert (distributed - train(slice(None), lambda *_: None)).abs().max() < 1e-12
