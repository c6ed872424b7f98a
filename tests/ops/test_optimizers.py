"""Optimizers and updaters on the servers."""

import subprocess
import sys

import pytest
import torch

import kvstore
from kvserver.launch.processes import SERVE, read_address
from tests.jobs import Worker, outcomes, run_job, successes

SHAPES = [(3,), (5, 7), (4096,), (130, 301), ()]
OPTIMIZERS = [
    (torch.optim.SGD, {"lr": 0.1}),
    (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "dampening": 0.1, "weight_decay": 0.01}),
    (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True, "maximize": True}),
    (torch.optim.Adam, {"lr": 0.01, "betas": (0.8, 0.99), "weight_decay": 0.1}),
    (torch.optim.Adam, {"lr": 0.01, "amsgrad": True, "weight_decay": 0.1, "decoupled_weight_decay": True}),
    (torch.optim.AdamW, {"lr": 0.01, "eps": 1e-3}),
    (torch.optim.Adagrad, {"lr": 0.1, "lr_decay": 0.01, "initial_accumulator_value": 0.5}),
    (torch.optim.RMSprop, {"lr": 0.01}),
    (torch.optim.RMSprop, {"lr": 0.01, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
]


def draw(seed, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator, dtype=dtype) for shape in SHAPES]


def train(kv, kind, settings, steps=50, dtype=torch.float32):
    """The weights on the servers, and those of torch's optimizer, after the same steps."""
    keys, weights, reference = list(range(len(SHAPES))), draw(0, dtype), draw(0, dtype)
    optimizer = kind(reference, **settings)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    kv.init(keys, weights)
    kv.set_optimizer(optimizer)
    for step in range(steps):
        gradients = [draw(1 + step * 8 + rank, dtype) for rank in range(kv.num_workers)]
        kv.set_hyperparameters(lr=scheduler.get_last_lr()[0])
        kv.pushpull(keys, gradients[kv.rank], weights, op="mean", async_op=True)
        for parameter, *own in zip(reference, *gradients, strict=True):
            parameter.grad = sum(own) / len(own)
        optimizer.step()
        scheduler.step()
    kv.wait()
    return weights, reference


@pytest.mark.parametrize("servers", [1, 3])
def test_each_optimizer_matches_torch_over_fifty_steps_under_a_scheduler(servers):
    def body(kv):
        for number, case in enumerate(OPTIMIZERS):
            torch.testing.assert_close(*train(kv.scope(str(number)), *case), rtol=1e-4, atol=1e-4)

    run_job(body, servers=servers)


def test_the_bits_depend_neither_on_the_servers_nor_on_neighbouring_keys():
    def body(kv):
        results = [train(kv.scope(str(number)), *case, steps=4)[0] for number, case in enumerate(OPTIMIZERS)]
        return [weight.numpy().tobytes() for weights in results for weight in weights]

    assert run_job(body, workers=1, servers=3) == [body(kvstore.create("local"))]


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_other_dtypes_match_torch(dtype):
    for case in OPTIMIZERS[3:7]:
        torch.testing.assert_close(*train(kvstore.create("local"), *case, steps=5, dtype=dtype))


def test_the_reference_value_of_sgd():
    def body(kv):
        kv.init(3, torch.ones(2, 3))
        kv.set_optimizer("sgd", lr=2)
        for _ in range(4):
            kv.push(3, torch.full((2, 3), kv.rank + 1.0))
        return kv.pull(3).unique().tolist(), kv.all_reduce(torch.ones(())).item()

    assert run_job(body, workers=3, servers=2) == [([1 - 4 * 3 * 4], 3)] * 3


def test_gradients_are_rescaled_and_then_clipped_and_keys_may_have_their_own_settings():
    kv = kvstore.create("local")
    kv.init(["a", "b"], [torch.zeros(3)] * 2)
    kv.set_optimizer("SGD", lr=1, rescale_grad=0.5, clip_gradient=2)
    kv.set_hyperparameters("b", lr=torch.tensor(10.0))

    a, b = kv.pushpull(["a", "b"], [torch.tensor([2.0, 6.0, -8.0]) for _ in "ab"])

    assert (a.tolist(), b.tolist()) == ([-1, -2, 2], [-10, -20, 20])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_keeps_master_values_which_a_broadcast_replaces(dtype):
    kv, one = kvstore.create("local"), torch.ones(5, dtype=dtype)
    kv.init("w", one)
    kv.set_optimizer("sgd", lr=2**-14)
    for _ in range(256):
        kv.push("w", one)
    assert kv.pull("w").tolist() == [1 - 2**-6] * 5

    kv.broadcast("w", 2 * one, None)
    assert kv.pushpull("w", 0 * one).tolist() == [2] * 5


def test_a_round_without_data_takes_no_step_and_another_optimizer_starts_afresh():
    kv = kvstore.create("local")
    kv.init("w", torch.ones(2))
    kv.set_optimizer("rmsprop", lr=0, momentum=0.9, weight_decay=1)
    kv.push("w", torch.ones(2))
    kv.set_optimizer("sgd", lr=1, momentum=0.9, weight_decay=0.5)
    assert kv.pushpull("w", None).tolist() == [1, 1]
    assert kv.pushpull("w", torch.ones(2)).tolist() == [-0.5, -0.5]
    kv.set_optimizer(None)
    assert kv.pushpull("w", torch.ones(2)).tolist() == [1, 1]


def test_workers_that_disagree_about_a_setting_all_get_its_name():
    def body(kv):
        kv.init("w", torch.ones(9000))
        kv.set_optimizer("adam", lr=0.5 + kv.rank)
        kv.pushpull("w", torch.ones(9000))

    for error in outcomes(body):
        assert isinstance(error, kvstore.Mismatch)
        assert all(text in str(error) for text in ("key 'w'", "lr=0.5", "lr=1.5"))


class Custom(torch.optim.SGD):
    pass


@pytest.mark.parametrize(
    ("optimizer", "settings", "text"),
    [
        ("lion", {}, "unknown optimizer 'lion'"),
        ("sgd", {"learning_rate": 1}, "no setting 'learning_rate'"),
        ("sgd", {"lr": -1}, "lr must be"),
        ("sgd", {"lr": "0.1"}, "lr must be"),
        ("sgd", {"nesterov": True}, "needs a momentum"),
        ("adam", {"betas": (0.9, 1)}, "betas must be"),
        (torch.optim.LBFGS([torch.ones(1)]), {}, "needs whole tensors"),
        (Custom([torch.ones(1)]), {}, "never code"),
        (
            torch.optim.SGD([{"params": torch.ones(1)}, {"params": torch.ones(1), "lr": 5}]),
            {},
            "groups differ",
        ),
    ],
)
def test_a_refused_optimizer_changes_nothing(optimizer, settings, text):
    kv = kvstore.create("local")
    with pytest.raises(kvstore.Mismatch, match=text):
        kv.set_optimizer(optimizer, **settings)
    assert kv.pushpull("new", torch.ones(1)).item() == 1


def test_with_an_optimizer_a_key_needs_a_value_and_floats():
    kv = kvstore.create("local")
    kv.init("count", torch.tensor(1))
    kv.set_optimizer("sgd")
    with pytest.raises(kvstore.UnknownKey):
        kv.pushpull("new", torch.ones(1))
    with pytest.raises(kvstore.Mismatch, match="sgd needs floats"):
        kv.push("count", torch.tensor(1))


@pytest.mark.parametrize("size", [None, 16])
def test_update_params_on_kvstore_steps_each_parameter_once_on_every_device(size):
    def body(kv):
        names = [f"p{index}" for index in range(40)]
        weights = [[torch.empty(3), torch.empty(3)] for _ in names]
        gradients = [
            [torch.full((3,), float(index))] * 2 if index % 7 else [None, None] for index in range(40)
        ]
        kvstore.model.initialize_kvstore(kv, weights, dict.fromkeys(names, torch.ones(3)), names, True)
        kv.set_optimizer("sgd", lr=0.5)
        kvstore.model.update_params_on_kvstore(weights, gradients, kv, names, size)
        return [torch.cat(devices).unique().item() for devices in weights]

    assert run_job(body, servers=2) == [[1 - 2 * index if index % 7 else 1 for index in range(40)]] * 2


def test_a_local_updater_gets_each_whole_key_once_a_round():
    kv, seen = kvstore.create("local"), []
    kv.init([3, "big"], [torch.ones(2, 3), torch.ones(900, 1000)])

    def updater(key, gradient, weight):
        seen.append((key, tuple(weight.shape)))
        weight += 2 * gradient

    kv.set_updater(updater)
    kv.push([3, "big"], [[torch.ones(2, 3)] * 4, torch.ones(900, 1000)])

    assert [value.unique().item() for value in kv.pull([3, "big"])] == [9, 3]
    assert seen == [(3, (2, 3)), ("big", (900, 1000))]


@pytest.mark.parametrize("type", ["dist_sync", "dist_async"])
def test_a_servers_updater_sees_whole_keys_and_its_errors_reach_the_workers(tmp_path, type):
    (tmp_path / "rule.py").write_text(
        "def normalise(key, g, w):\n    w -= {'w': g / g.norm(dim=1)[:, None]}[key]\n"
    )
    flags = ["--bind", "127.0.0.1:0", "--workers", "1", "--updater", "rule:normalise"]

    def body():
        kv = kvstore.create(type, address=address)
        kv.init(["w", "other"], [torch.zeros(2, 250_000)] * 2)
        with pytest.raises(kvstore.Mismatch, match="--updater"):
            kv.set_updater(print)
        assert kv.scope("plain").pushpull("w", torch.ones(1)).item() == 1
        torch.testing.assert_close(kv.pushpull("w", torch.ones(2, 250_000)), torch.full((2, 250_000), -0.002))
        with pytest.raises(kvstore.KVStoreError, match="key 'other': the updater raised KeyError"):
            kv.pushpull("other", torch.ones(2, 250_000))

    with subprocess.Popen([*SERVE, *flags], cwd=tmp_path, stdout=subprocess.PIPE) as server:
        try:
            address = str(read_address(server))
            successes([Worker(body, {}).outcome()])
        finally:
            server.kill()


def test_an_updater_that_cannot_be_loaded_stops_the_server_at_once():
    command = [sys.executable, "-m", "kvserver", "serve", "--workers=1", "--updater=nowhere:nothing"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "cannot load the updater 'nowhere:nothing'" in result.stderr
