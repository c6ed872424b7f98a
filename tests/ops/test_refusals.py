"""A call that is refused for its arguments names the cause, and changes nothing."""

import numpy as np
import pytest
import torch

import kvstore
from kvserver.limits import KEY_BYTES_MAX, OBJECT_BYTES_MAX
from kvstore import Mismatch, UnknownKey
from tests.tensors import full, same


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape or (2, 3), dtype=dtype)


def endless():
    loop = []
    loop.append((loop,))
    return loop


# The store holds "w", float32 of shape (2, 3), and "count", int64 of that shape.
MISMATCHES = {
    "shape": (lambda kv: kv.push("w", ones(3, 2)), r"'w'.*rank \d.*\(2, 3\).*\(3, 2\)"),
    "dtype": (lambda kv: kv.push("w", ones(dtype=torch.float64)), r"'w'.*rank \d.*float32.*float64"),
    "second init": (lambda kv: kv.init("w", ones(6)), r"\(2, 3\).*\(6,\)"),
    "out": (lambda kv: kv.pushpull("w", ones(), ones(6)), r"\(2, 3\).*\(6,\)"),
    "one device": (lambda kv: kv.push("w", [ones(), ones(1, 3)]), r"\(1, 3\)"),
    "abstaining": (lambda kv: kv.push("w", ones(6), weight=0), r"\(6,\)"),
    "last of a list": (lambda kv: kv.pushpull(["new", "w", "count"], [ones()] * 3), "'count'.*int64"),
    "last of an init": (lambda kv: kv.init(["new", "w"], [ones(), ones(6)]), "'w'"),
    "too few values": (lambda kv: kv.push(["w", "count"], [ones()]), "2 values, not 1"),
    "no list of values": (lambda kv: kv.push(["w", "count"], ones()), "list of values, not a Tensor"),
    "too few priorities": (lambda kv: kv.pull(["w", "count"], priority=[1]), "2 priorities, not 1"),
    "no devices": (lambda kv: kv.push("w", []), "'w'.*empty list"),
    "a number": (lambda kv: kv.push("w", 1.0), "'w'.*got float"),
    "nested numbers": (lambda kv: kv.init("new", [1.0, 2.0]), "'new'.*got float"),
    "init of None": (lambda kv: kv.init("new", None), "'new'.*got NoneType"),
    "bool": (lambda kv: kv.init("new", ones(dtype=torch.bool)), "bool is not supported"),
    "objects": (lambda kv: kv.init("new", np.array([object()])), "object is not supported"),
    "sparse": (lambda kv: kv.push("w", ones().to_sparse()), "got sparse .*sparse=True"),
    "meta": (lambda kv: kv.pull("w", ones().to("meta")), "meta"),
    "expanded out": (lambda kv: kv.pushpull("w", ones(3).expand(2, 3)), "expanded"),
    "read-only out": (lambda kv: kv.pull("w", np.broadcast_to(ones().numpy(), (2, 3))), "read-only"),
    "float key": (lambda kv: kv.init(1.0, ones()), "int or a str.*float"),
    "bool key": (lambda kv: kv.init(["new", True], [ones(), ones()]), "int or a str.*bool"),
    "huge key": (lambda kv: kv.init(["new", 2**64], [ones(), ones()]), "64 bits"),
    "long key": (lambda kv: kv.init("k" * (KEY_BYTES_MAX + 1), ones()), "bytes long"),
    "broken key": (lambda kv: kv.pull("\udc80"), "not valid Unicode"),
    "op": (lambda kv: kv.push("w", ones(), op="max"), "'sum', 'mean', not 'max'"),
    "integer mean": (lambda kv: kv.push("count", ones(dtype=torch.int64), op="mean"), "int64.*mean"),
    "integer fraction": (lambda kv: kv.push("count", ones(dtype=torch.int64), weight=0.5), "fractional"),
    "complex max": (lambda kv: kv.all_reduce(ones(dtype=torch.complex64), "max"), "no order"),
    "negative weight": (lambda kv: kv.push("w", ones(), weight=-1), "weight.*-1"),
    "NaN weight": (lambda kv: kv.push("w", ones(), weight=float("nan")), "weight.*nan"),
    "huge weight": (lambda kv: kv.push("count", ones(dtype=torch.int64), weight=1e30), r"weight.*1e\+30"),
    "priority": (lambda kv: kv.push("w", ones(), "high"), "priority.*'high'"),
    "huge priority": (lambda kv: kv.push("w", ones(), 10**400), "priority"),
    "out as priority": (lambda kv: kv.push("w", ones(), ones()), "priority"),
    "reducing a number": (lambda kv: kv.all_reduce(0.5), "got float"),
    "scope": (lambda kv: kv.scope(""), "non-empty str"),
    "tensor as object": (lambda kv: kv.all_gather_object({"loss": ones()}), "Tensor is not plain data"),
    "duration as object": (lambda kv: kv.all_gather_object(np.timedelta64(1, "s")), "timedelta"),
    "large object": (lambda kv: kv.all_gather_object(bytes(OBJECT_BYTES_MAX)), "over the limit"),
    "endless object": (lambda kv: kv.all_gather_object(endless()), "cannot send"),
}
UNKNOWN = {
    "push": lambda kv: kv.push("new", ones()),
    "pull": lambda kv: kv.pull("new"),
    "pull into": lambda kv: kv.pull("new", ones()),
    "list": lambda kv: kv.push(["w", "new"], [ones(), ones()]),
    "pushpull of nothing": lambda kv: kv.pushpull("new", None),
}


def refused_on_the_last_rank(kv, call, kind, pattern):
    """Only one rank errs, so a round or a collective call that it had begun would put it out of step."""
    kv.init(["w", "count"], [ones() * 7, ones(dtype=torch.int64)])
    if kv.rank == kv.num_workers - 1:
        with pytest.raises(kind, match=pattern):
            call(kv)
    same(kv.pull("w"), 7)
    with pytest.raises(UnknownKey):
        kv.pull("new")
    same(kv.pushpull("w", ones()), kv.num_workers)
    same(kv.all_reduce(full(1)), kv.num_workers)
    assert kv.all_gather_object(kv.rank) == list(range(kv.num_workers))


@pytest.mark.parametrize("case", MISMATCHES)
def test_a_mismatch(kv, case):
    call, pattern = MISMATCHES[case]
    refused_on_the_last_rank(kv, call, Mismatch, pattern)


@pytest.mark.parametrize("case", UNKNOWN)
def test_an_unknown_key(kv, case):
    refused_on_the_last_rank(kv, UNKNOWN[case], UnknownKey, r"^key 'new'.*rank \d.*init")


def test_an_init_that_differs_from_that_of_rank_0_can_be_put_right(kv):
    if not kv.is_main:
        with pytest.raises(Mismatch, match=rf"'w'.*rank {kv.rank}.*\(2, 3\).*\(3, 2\)"):
            kv.init("w", ones(3, 2))
    kv.init("w", ones() + kv.rank)
    same(kv.pull("w"), 1)


def test_rank_0_must_have_something_to_broadcast(kv):
    if kv.is_main:
        with pytest.raises(Mismatch, match="rank 0 must pass a value"):
            kv.broadcast("w", None, ones())
    same(kv.broadcast("w", ones() + kv.rank, ones() * 0), 1)


def test_errors_are_also_the_builtin_ones():
    for name in ("UnknownKey", "Mismatch", "WorkerLost", "ServerLost", "Timeout", "Deadlock", "AuthError"):
        assert issubclass(getattr(kvstore, name), kvstore.KVStoreError)
    assert issubclass(UnknownKey, KeyError)
    assert issubclass(Mismatch, ValueError)
    assert issubclass(kvstore.Timeout, TimeoutError)
