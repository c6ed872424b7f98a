"""Numbers and shapes at the edge of what a store takes."""

import numpy as np
import pytest
import torch

import kvstore


@pytest.mark.parametrize("count", [1e1, np.float32(10), np.int8(10)])
def test_a_whole_number_may_be_a_float(local, count):
    local.init_table("t", (None, 2.0), max_rows=count, expire_after_steps=1e6)
    local.push("t", kvstore.Rows(torch.arange(20), torch.ones(20, 2)))
    assert local.num_rows("t") == 10


@pytest.mark.parametrize(
    ("count", "words"),
    [
        *((one, "1 or more") for one in (1.5, 0.0, float("inf"), float("nan"), True, "7")),
        (1e19, "from 1 to 9,223,372,036,854,775,807"),
    ],
)
def test_any_other_is_refused_with_the_limit(local, count, words):
    with pytest.raises(kvstore.Mismatch, match=f"max_rows must be a whole number,? {words}"):
        local.init_table("t", (None, 2), max_rows=count)


@pytest.mark.parametrize(
    "call",
    [
        lambda kv, tensor: kv.init("k", tensor),
        lambda kv, tensor: kv.init("k", tensor, sparse=True),
        lambda kv, tensor: kv.init_table("k", tensor.shape),
        lambda kv, tensor: kv.init_table("k", (None, *tensor.shape[1:])),
        lambda kv, tensor: kv.pushpull("k", tensor),
        lambda kv, tensor: kv.broadcast("k", tensor, tensor),
        lambda kv, tensor: kv.all_reduce(tensor),
        lambda kv, tensor: (kv.init("k", torch.ones(1)), kv.push("k", tensor)),
        lambda kv, tensor: (kv.init("k", torch.ones(1)), kv.pull("k", tensor)),
    ],
)
def test_65_dimensions_are_refused_with_the_limit(local, call):
    with pytest.raises(kvstore.Mismatch, match=r"it has 65 dimensions, and a key may have (64|32)"):
        call(local, torch.ones([1] * 65))
    assert local.pushpull("other", torch.ones(1)) == 1
