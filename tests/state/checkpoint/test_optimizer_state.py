"""Moving one key's optimizer state between the servers and torch."""

import pytest
import torch

import kvstore
from tests.jobs import run_job

SHAPE = (1100, 1000)  # More than one part.


def gradient(step, shape=SHAPE):
    return torch.randn(shape, generator=torch.Generator().manual_seed(step))


def test_state_goes_from_torch_to_the_servers_and_back():
    def body(kv):
        for name, kind, settings in [
            ("adam", torch.optim.Adam, {"amsgrad": True}),
            ("sgd", torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
        ]:
            store, weight = kv.scope(name), torch.nn.Parameter(torch.ones(SHAPE))
            reference = kind([weight], lr=0.1, **settings)
            for step in range(3):
                weight.grad = gradient(step)
                reference.step()
            store.init("w", weight)
            store.set_optimizer(reference)
            assert store.get_optimizer_state("w") == {}
            store.set_optimizer_state("w", reference.state[weight] if kv.is_main else {})
            assert torch.equal(store.pull("w"), weight)

            weight.grad = gradient(3)
            reference.step()
            store.push("w", weight.grad, op="mean")
            if kv.rank == 1:
                expected = {"step": torch.tensor(2.0), **reference.state[weight]}
                torch.testing.assert_close(store.get_optimizer_state("w"), expected)
            torch.testing.assert_close(store.pull("w"), weight.detach())

        with pytest.raises(kvstore.Mismatch, match=r"rank 0: .* sgd keeps no 'exp_avg'"):
            store.set_optimizer_state("w", {"exp_avg": weight})
        store.set_optimizer_state("w", {})
        assert store.get_optimizer_state("w") == {}

    run_job(body, workers=2, servers=2)


@pytest.mark.parametrize("shape", [(5, 3), (), (0, 2)])
def test_half_precision_takes_its_master_values_along(shape):
    kv = kvstore.create("local")
    kv.set_optimizer("adam", lr=1e-4)
    kv.init("a", torch.ones(shape).bfloat16())
    kv.push("a", gradient(0, shape).bfloat16())
    kv.init("b", kv.pull("a"))
    kv.set_optimizer_state("b", kv.get_optimizer_state("a"))
    kv.push(["a", "b"], [gradient(1, shape).bfloat16()] * 2)
    state = kv.get_optimizer_state("b")
    assert (state["step"], state["master"].dtype, state["master"].shape) == (2, torch.float32, shape)
    torch.testing.assert_close(state, kv.get_optimizer_state("a"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("optimizer", "state", "text"),
    [
        (None, {"step": 1}, "no optimizer"),
        ("adam", {"exp_avg": torch.ones(3)}, "needs a whole number as its 'step'"),
        ("adam", {"step": 1, "exp_avg": torch.ones(4)}, r"of shape \(3,\), got \(4,\)"),
        ("adam", {"step": 1, "sum": torch.ones(3)}, "keeps no 'sum'"),
        ("adam", [], "is a dict"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(optimizer, state, text):
    kv = kvstore.create("local")
    kv.init("w", torch.ones(3))
    kv.set_optimizer(optimizer)
    with pytest.raises(kvstore.Mismatch, match=text):
        kv.set_optimizer_state("w", state)
    assert kv.get_optimizer_state("w") == {}
