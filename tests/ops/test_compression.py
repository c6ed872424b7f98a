"""`set_gradient_compression`, on every worker of several kinds of job."""

import hashlib
import itertools
import math

import numpy as np
import pytest
import torch

import kvstore

TWO_BIT = {"type": "2bit", "threshold": 0.5}
ONE_BIT = {"type": "1bit"}
ADAPTIVE = [
    ONE_BIT,
    *({"type": "qbit", "bits": bits} for bits in (2, 4, 8)),
    {"type": "fp16"},
    {"type": "bf16"},
]


def label(setting):
    return f"{setting['type']}{setting.get('bits', '')}"


def noise(seed, size, dtype=torch.float32):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed)).to(dtype)


def agreed(kv, *tensors):
    digest = hashlib.sha256(b"".join(one.view(torch.uint8).numpy().tobytes() for one in tensors)).hexdigest()
    return set(kv.all_gather_object(digest)) == {digest}


@pytest.mark.parametrize(("size", "sign"), [(3, 1), (70_001, -1)])
def test_two_bits_give_the_reference_values(kv, size, sign):
    kv.set_gradient_compression(TWO_BIT)
    kv.init("w", torch.full((size,), 0.123))
    assert torch.equal(kv.pull("w"), torch.full((size,), 0.123))
    half = kv.num_workers / 2
    for pushed, pulled in zip([0, 0.4, 0.1, 0.2, 0.3, 0.5], [0, 0, half, 0, half, half], strict=True):
        value = torch.full((size,), sign * float(pushed))
        kv.push("w", value)
        assert torch.equal(kv.pull("w"), torch.full((size,), sign * float(pulled)))
        assert torch.equal(value, torch.full((size,), sign * float(pushed)))


def test_a_sum_below_n_thresholds_waits_in_the_servers_residual(kv):
    kv.set_gradient_compression(TWO_BIT)
    n = kv.num_workers
    pulled = [kv.pushpull("w", torch.tensor(0.5 * kv.is_main)).item() for _ in range(2 * n)]
    assert pulled == ([0] * (n - 1) + [n / 2]) * 2


@pytest.mark.parametrize("op", ["sum", "mean"])
def test_the_threshold_of_an_outcome_follows_the_weights_despite_rounding(kv, op):
    kv.set_gradient_compression({"type": "2bit", "threshold": 0.7})
    total = sum(range(3, 3 + kv.num_workers)) if op == "sum" else 1
    for _ in range(5):
        outcome = kv.pushpull("w", torch.tensor([0.7, 0, -0.7]), op=op, weight=3 + kv.rank)
        assert torch.equal(outcome, torch.tensor([0.7 * total, 0, -0.7 * total]))


def test_one_bit_gives_the_reference_values_whatever_lies_beside_the_key(kv):
    kv.set_gradient_compression(ONE_BIT)
    values = [torch.full((5,), 100.0), torch.tensor([3.0, 1, -1, -5]), torch.full((5,), -100.0)]
    kv.pushpull(["before", "w", "after"], values, op="mean")
    assert [value.tolist() for value in values] == [[100] * 5, [2, 2, -3, -3], [-100] * 5]
    # The residual is (1, -1, 2, -2).
    assert kv.pushpull("w", torch.zeros(4), op="mean").tolist() == [1.5, -1.5, 1.5, -1.5]


def test_one_bit_compresses_the_sum_too_with_a_residual_of_its_own(kv):
    if kv.num_workers == 1:
        return
    kv.set_gradient_compression(ONE_BIT)
    exact_in_one_bit = [[1.0, -1, 1, -1], [2.0, 2, -2, -2], [0.0] * 4][kv.rank]
    assert kv.pushpull("w", torch.tensor(exact_in_one_bit)).tolist() == [2, 2, -2, -2]
    assert kv.pushpull("w", torch.zeros(4)).tolist() == [1, -1, 1, -1]


@pytest.mark.parametrize("setting", ADAPTIVE, ids=label)
def test_what_was_left_out_comes_later_and_all_get_the_same_bytes(kv, setting):
    kv.set_gradient_compression(setting)
    sizes = [1, 7, 1500, 4096, 40_003]
    keys, arrived = list(range(len(sizes))), [torch.zeros(size) for size in sizes]
    for step in range(20):
        values = [noise(kv.rank, size) * (step == 0) for size in sizes]
        kv.pushpull(keys, values)
        if step == 0:
            first = torch.cat(values)
            assert agreed(kv, *values)
            assert all(map(torch.equal, kv.pull(keys), values))
        arrived = [so_far + value for so_far, value in zip(arrived, values, strict=True)]
    exact = [sum(noise(rank, size) for rank in range(kv.num_workers)) for size in sizes]
    early, late = ((got - torch.cat(exact)).norm() for got in (first, torch.cat(arrived)))
    assert early > 0.01
    assert late < early / 2


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_other_floats_are_compressed_and_keep_their_dtype(kv, dtype):
    kv.set_gradient_compression(ONE_BIT)
    outcome = kv.pushpull("w", torch.tensor([[3, -1], [1, -5]], dtype=dtype).T, op="mean")
    assert (outcome.dtype, outcome.tolist()) == (dtype, [[2, 2], [-3, -3]])
    assert agreed(kv, outcome := kv.pushpull("long", noise(kv.rank, 50_000, dtype)))
    assert len(outcome[:128].unique()) == 2
    assert kv.pushpull("empty", torch.zeros(0, 3, dtype=dtype)).shape == (0, 3)


def test_what_must_be_exact_is(kv):
    kv.set_gradient_compression(ONE_BIT)
    n, value = kv.num_workers, torch.arange(-9.0, 9000)
    kv.pushpull("w", value.clone())
    assert torch.equal(kv.broadcast("w", value, torch.empty_like(value)), value)
    assert torch.equal(kv.pull("w"), value)
    assert torch.equal(kv.all_reduce(value.clone()), n * value)
    assert torch.equal(kv.pushpull("integers", value.long()), n * value.long())
    assert torch.equal(kv.pushpull("complex", value * (1 + 2j)), n * value * (1 + 2j))
    assert torch.equal(kv.scope("own").pushpull("w", value.clone()), n * value)
    kv.init("table", torch.zeros(3, 4), sparse=True)
    rows = torch.tensor([[0.0] * 4, [3, 1, -1, -5], [0] * 4])
    kv.push("table", rows.to_sparse(1))
    assert torch.equal(kv.pull("table"), n * rows)
    kv.set_gradient_compression({"type": "fp16"})
    huge = torch.full((3,), 2.0**100, dtype=torch.bfloat16)
    assert torch.equal(kv.pushpull("already half", huge.clone(), op="mean"), huge)
    kv.set_gradient_compression(None)
    assert torch.equal(kv.pushpull("w", value.clone()), n * value)


@pytest.mark.parametrize("compression_first", [True, False])
def test_a_servers_optimizer_gets_compressed_gradients_and_returns_exact_weights(kv, compression_first):
    weights = torch.tensor([0.25, 10, 200, 3000])
    kv.init(["w", "slow"], [weights, weights])
    if compression_first:
        kv.set_gradient_compression(ONE_BIT)
    kv.set_optimizer("sgd", lr=2)
    kv.set_hyperparameters("slow", lr=1)
    if not compression_first:
        kv.set_gradient_compression(ONE_BIT)
    for key, rate in (("w", 2), ("slow", 1)):
        new = kv.pushpull(key, torch.tensor([3.0, 1, -1, -5]), op="mean")
        assert torch.equal(new, weights - rate * torch.tensor([2, 2, -3, -3]))


def test_a_push_of_none_counts_as_zeros_and_keeps_its_residual(kv):
    kv.set_gradient_compression(TWO_BIT)
    n, out = kv.num_workers, torch.ones(2)
    assert kv.pushpull("w", torch.tensor([0.25, 0.5])).tolist() == [0, n / 2]
    assert kv.pushpull("w", None, out).tolist() == [0, 0]
    assert kv.pushpull("w", torch.ones(2), weight=0).tolist() == [0, 0]
    assert kv.pushpull("w", torch.tensor([0.25, 0])).tolist() == [n / 2, 0]
    # An abstainer is not one of the n.
    assert kv.pushpull("w", torch.tensor([0, 0.5]), weight=int(kv.is_main)).tolist() == [0, 0.5]


@pytest.mark.parametrize(
    ("setting", "bad"),
    list(zip([TWO_BIT, TWO_BIT, *ADAPTIVE], itertools.cycle([math.inf, math.nan, -math.inf]))),
    ids=str,
)
def test_an_overflow_reaches_all_and_leaves_nothing_behind(kv, setting, bad):
    kv.set_gradient_compression(setting)
    keys, culprit = ["early", "w", "late"], kv.rank == kv.num_workers - 1
    values = [noise(kv.rank, 9000) * 1000 for _ in keys]
    values[1][5000] = bad if culprit else 1
    for key, value in zip(keys, values, strict=True):
        kv.pushpull(key, value)
    torch.testing.assert_close(values[1][5000], torch.tensor(bad), equal_nan=True)
    assert values[1][:4096].isfinite().all()
    for key in keys:
        assert not kv.pushpull(key, torch.zeros(9000)).any()


def test_another_setting_starts_without_residuals_and_the_same_one_keeps_them(kv):
    kv.set_gradient_compression(TWO_BIT)
    kv.pushpull("w", torch.tensor([0.25, 100.0 * kv.is_main]))
    kv.set_gradient_compression({"type": "2bit"})
    assert kv.pushpull("w", torch.tensor([0.25, 0]))[0] == kv.num_workers / 2
    kv.set_gradient_compression({"type": "fp16"})
    assert kv.pushpull("w", torch.zeros(2)).tolist() == [0, 0]


def test_a_scope_inherits_the_setting_only_if_asked_to(kv):
    early = kv.scope("early", inherit_compression=True).scope("inner", inherit_compression=True)
    kv.set_gradient_compression({"type": "qbit", "bits": np.int64(4)})
    late = kv.scope("late", inherit_compression=True)
    assert early.gradient_compression == late.gradient_compression == {"type": "qbit", "bits": 4}
    assert kv.scope("own").gradient_compression is None
    late.set_gradient_compression(ONE_BIT)
    assert kv.scope("late", inherit_compression=True).gradient_compression == ONE_BIT
    kv.set_gradient_compression({"type": "none"})
    assert early.gradient_compression is late.gradient_compression is kv.gradient_compression is None


def test_a_bad_setting_is_refused_and_changes_nothing(kv):
    kv.set_gradient_compression(TWO_BIT)
    for setting, text in [
        ("1bit", "is a dict such as"),
        ({}, "one of 'none', '2bit', '1bit', 'fp16', 'bf16', 'qbit', 'topk', not None"),
        ({"type": ["3bit"]}, r"not \['3bit'\]"),
        ({"type": "qbit"}, "2, 4 or 8, not None"),
        ({"type": "qbit", "bits": 3}, "2, 4 or 8, not 3"),
        ({"type": "1bit", "threshold": 1}, "no setting 'threshold'"),
        ({"type": "2bit", "treshold": 1}, "no setting 'treshold'. It has only 'threshold'"),
        *(({"type": "2bit", "threshold": bad}, "positive") for bad in (0, -1, math.nan, math.inf, "1", True)),
    ]:
        with pytest.raises(kvstore.Mismatch, match=text):
            kv.set_gradient_compression(setting)
    assert kv.gradient_compression == TWO_BIT
