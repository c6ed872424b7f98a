"""The sketch from which the workers estimate the norm of their mean gradient."""

import math

import pytest
import torch

from kvstore.training.exchange.norms.sketch import WIDTH, LocalNorms, Measures

SHAPES = {"bias": (700,), "square": (1024, 1024), "table": (3000, 256), "odd": (WIDTH + 1,), "empty": (0,)}
EVERYTHING = Measures(sketch=True, overflow=True)


def summary(parts, measures=EVERYTHING, shapes=SHAPES):
    norms = LocalNorms({name: math.prod(shape) for name, shape in shapes.items()}, measures)
    for name, part in parts:
        norms.add(name, part)
    return norms.summary()


def true_norm(gradients, norm_type=2.0):
    return torch.cat([one.double().flatten() for one in gradients.values()]).norm(norm_type).item()


def low_rank(shape):
    return torch.randn(shape[0], 1).mul(torch.randn(math.prod(shape[1:]))).view(shape)


KINDS = {
    "noise": torch.randn,
    "constant": torch.ones,
    "low rank": low_rank,
    "heavy tails": lambda shape: torch.randn(shape) ** 3,
    "a few rows": lambda shape: (torch.randn(shape).movedim(0, -1) * (torch.rand(shape[0]) < 0.02)).movedim(
        -1, 0
    ),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_the_sketch_has_the_norm_of_the_gradient_within_one_percent(kind, seed):
    torch.manual_seed(seed)
    gradients = {name: KINDS[kind](shape) for name, shape in SHAPES.items()}
    found = summary(gradients.items())
    assert found.norm == pytest.approx(true_norm(gradients), rel=1e-3)
    assert found.sketch.norm().item() == pytest.approx(found.norm, rel=0.01)
    assert not found.overflowed


def test_the_sketch_of_a_sum_is_the_sum_of_the_sketches_whether_dense_or_sparse():
    torch.manual_seed(0)
    dense = torch.randn(SHAPES["table"])
    rows = KINDS["a few rows"](SHAPES["table"])
    whole, in_parts = (
        summary([("table", dense + rows)]),
        summary([("table", dense), ("table", rows.to_sparse(1))]),
    )
    torch.testing.assert_close(in_parts.sketch, whole.sketch)
    assert whole.norm < in_parts.norm == pytest.approx((dense.norm() + rows.norm()).item(), rel=1e-3)


def test_a_model_that_fits_in_the_sketch_is_measured_exactly():
    shapes = {"first": (300, 300), "second": (5,)}
    gradients = {name: torch.randn(shape) for name, shape in shapes.items()}
    found = summary(gradients.items(), shapes=shapes)
    assert found.sketch.double().norm().item() == pytest.approx(true_norm(gradients), rel=1e-9)


@pytest.mark.parametrize("norm_type", [1.0, 3.0, math.inf])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_norms_and_dtypes(norm_type, dtype):
    gradients = {name: torch.randn(shape).to(dtype) for name, shape in SHAPES.items()}
    found = summary(gradients.items(), Measures(norm_type))
    assert found.norm == pytest.approx(true_norm(gradients, norm_type), rel=1e-3)


@pytest.mark.parametrize(
    ("value", "overflowed"), [(math.inf, True), (-math.inf, True), (math.nan, True), (1e30, False)]
)
def test_an_overflow_is_told_from_a_large_value(value, overflowed):
    gradient = torch.zeros(SHAPES["square"])
    gradient[-1, 5] = value
    assert summary([("square", gradient)]).overflowed is overflowed
