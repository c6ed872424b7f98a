"""What a checkpoint holds, and how exactly it comes back."""

import collections
import json
import math
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

import kvstore
from kvserver.core.worker.transfers import Transfers
from kvserver.wire.data import Op
from tests.jobs import run_job
from tests.state.checkpoint.helpers import Box, assert_same


def every_kind():
    grid = torch.arange(12.0).reshape(3, 4)
    return {
        "numbers": [None, True, 1, 1.0, -0.0, 0.1, 2**53 + 1, -(10**50), math.inf, -math.inf, math.nan, 1j],
        "text": ["", "naïve\n", chr(0xD83D) + chr(0xDE00), b"\0\xff", b"", bytearray(b"ab")],
        "keys": {1: "int", "1": "str", (1, 2): "tuple", None: {"float": "inf"}},
        "containers": [(), (1, [2]), {1, 2}, frozenset("a"), collections.deque([1], 5)],
        "mappings": [collections.Counter({30: 2}), collections.defaultdict(list, a=[1])],
        "module": torch.nn.BatchNorm1d(2).state_dict(),
        "views": [grid.T, grid[:, ::2], grid[0].expand(2, 4), grid[1:2, 2], grid[2, 3], grid[:0]],
        "dtypes": [grid.to(one) for one in (torch.bfloat16, torch.bool, torch.int64, torch.float8_e5m2)],
        "complex": [(grid * 1j).to(torch.complex128).conj(), (grid * 1j).conj().imag],
        "autograd": [torch.nn.Parameter(grid), grid.clone().requires_grad_()],
        "torch": [grid.to_sparse(1), grid.shape, torch.float16, torch.device("cuda:1")],
        "arrays": [
            np.arange(6, dtype=">u2").reshape(2, 3).T,
            np.ones(2, ml_dtypes.bfloat16),
            np.ones((0, 2)),
        ],
        "scalars": [np.float64(0.1), np.bool_(True), np.array(3), np.array(["é"]), np.datetime64("2020-01")],
    }


def test_state_and_extra_come_back_exactly(tmp_path):
    kv, tied = kvstore.create("local"), torch.ones(1000)
    kv.register_state("box", box := Box(every_kind()))
    kv.save_checkpoint(tmp_path, extra=[every_kind(), tied, tied.detach()])
    box.value = None
    extra, first, second = kv.load_checkpoint(tmp_path)
    assert_same([box.value, extra], [every_kind()] * 2)
    assert first.data_ptr() == second.data_ptr() != tied.data_ptr()


def endless():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (print, "builtin_function"),
        (collections.namedtuple("Point", "x")(1), "Point"),
        (collections.defaultdict(lambda: 1), "defaultdict"),
        (np.array([None]), "array of object"),
        (np.ma.array([1]), "MaskedArray"),
        (torch.empty(1, device="meta"), "meta"),
        (endless(), "contains itself"),
    ],
)
def test_what_would_not_come_back_is_refused_when_saving(tmp_path, value, text):
    with pytest.raises(kvstore.Mismatch, match=rf"extra\['a'\]\[0\].*{text}"):
        kvstore.create("local").save_checkpoint(tmp_path / "new", extra={"a": [value]})
    assert not (tmp_path / "new").exists()


def test_a_scope_saves_what_is_within_it_but_no_scratch_and_loads_into_another(tmp_path):
    kv = kvstore.create("local")
    saved = kv.scope("saved")
    scratch = saved.scope("scratch", checkpoint=False)
    for store in (kv, saved, saved.scope("inner"), scratch, scratch.scope("inner")):
        store.init(3, torch.ones(2))
        store.register_state("box", Box(repr(store)))
    saved.all_reduce(torch.ones(1))
    saved.save_checkpoint(tmp_path)
    contents = json.loads(next(tmp_path.rglob("manifest.json")).read_text())["contents"]
    assert [key["scope"] for key in contents["keys"]] == [[], ["inner"]]
    assert [state["scope"] for state in contents["states"]] == [
        [],
        ["inner"],
        ["scratch"],
        ["scratch", "inner"],
    ]

    other = kv.scope("other")
    other.scope("scratch").register_state("box", box := Box())
    other.load_checkpoint(tmp_path)
    assert box.value == repr(scratch)
    assert other.scope("inner").pull(3).tolist() == [1, 1]


def test_states_load_in_order_of_registration_and_gaps_are_named(tmp_path, caplog):
    order = []

    class Noted(Box):
        def load_state_dict(self, state):
            order.append(state["value"])

    kv = kvstore.create("local")
    for name in ("a", "b", "old"):
        kv.register_state(name, Box(name))
    kv.save_checkpoint(tmp_path)
    kv = kvstore.create("local")
    kv.init("fresh", torch.ones(1))
    for name in ("b", "new", "a", "b", "given up"):
        kv.register_state(name, Noted())
    kv.register_state("given up", None)
    kv.load_checkpoint(tmp_path, strict=False)
    assert order == ["b", "a"]
    assert caplog.messages == [
        f"the checkpoint {tmp_path} does not have state 'new', key 'fresh' (left unchanged)",
        f"the checkpoint {tmp_path} has, but no worker has registered, state 'old'",
    ]
    with pytest.raises(kvstore.Mismatch, match="has no state_dict"):
        kv.register_state("a", 3)


def test_a_lazy_module_takes_its_shape_from_the_checkpoint(tmp_path):
    kv = kvstore.create("local")
    kv.register_state("model", saved := torch.nn.Linear(3, 2))
    kv.save_checkpoint(tmp_path)
    kv.register_state("model", lazy := torch.nn.LazyLinear(2))
    kv.load_checkpoint(tmp_path)
    assert torch.equal(lazy.weight, saved.weight)


def test_the_safetensors_library_reads_the_files(tmp_path):
    kv = kvstore.create("local")
    kv.init(["odd", "wide"], [torch.ones(3).bfloat16(), torch.tensor([1 + 2j], dtype=torch.complex128)])
    kv.save_checkpoint(tmp_path, extra=every_kind())
    (file,) = tmp_path.rglob("*.safetensors")
    tensors = safetensors.torch.load_file(file)
    assert_same(tensors["key.0.value.0"], torch.ones(3).bfloat16())
    assert tensors["key.1.value.0"].tolist() == [1, 2]


def small_job():
    """`version_1` and `version_2` are its checkpoints, with `extra=every_kind()`. Never write them again."""
    kv = kvstore.create("local")
    kv.register_state("box", Box({7: (b"x", math.inf)}))
    kv.init([1, "half"], [torch.ones(2, 3), torch.ones(3).half()])
    kv.set_optimizer("sgd", lr=0.5, momentum=0.5)
    kv.set_hyperparameters("half", lr=2**-12)
    kv.push([1, "half"], [torch.ones(2, 3), torch.ones(3).half()])
    kv.scope("tables").init("t", torch.arange(4).reshape(2, 2), sparse=True)
    return kv


def hashed_job():
    """`version_2_tables` is its checkpoint. Never write it again."""
    kv = kvstore.create("local")
    kv.init_table("t", (None, 2), "float16", seed=5, min_count=2, expire_after_steps=2)
    kv.set_optimizer("rowwise_adagrad", lr=0.5)
    for ids in ([-7, 2**62], [-7, 3, 2**62], [2**62]):
        kv.push("t", kvstore.Rows(torch.tensor(ids), torch.ones(len(ids), 2).half()))
    return kv


def test_a_checkpoint_of_a_hashed_table_loads_with_its_state_ages_and_counts(tmp_path):
    kv, original = kvstore.create("local"), hashed_job()
    kv.load_checkpoint(shutil.copytree(Path(__file__).with_name("version_2_tables"), tmp_path / "copy"))
    for store in (kv, original):
        store.push("t", kvstore.Rows(torch.tensor([3, 2**62]), torch.ones(2, 2).half()))
    rows = kv.read_rows("t", [-7, 3, 2**62])
    assert rows.any(dim=1).tolist() == [False, True, True]
    assert_same(rows, original.read_rows("t", [-7, 3, 2**62]))


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_each_version_loads(tmp_path, version):
    saved = shutil.copytree(Path(__file__).with_name(f"version_{version}"), tmp_path / "copy")
    kv = kvstore.create("local")
    kv.register_state("box", box := Box())
    assert_same(kv.load_checkpoint(saved), every_kind())
    assert_same(box.value, {7: (b"x", math.inf)})
    assert kv.scope("tables").row_sparse_pull("t", row_ids=[1]).values().tolist() == [[2, 3]]
    original = small_job()
    for store in (kv, original):
        store.push([1, "half"], [torch.ones(2, 3), torch.ones(3).half()])
    assert kv.pull(1).unique().item() == 1 - 0.5 - 0.75
    assert_same(kv.get_optimizer_state("half"), original.get_optimizer_state("half"))


def test_small_keys_travel_a_page_at_a_time_and_each_has_its_own_state(tmp_path, monkeypatch):
    names, requests, send = list(range(3000)), [], Transfers._send
    monkeypatch.setattr(
        Transfers, "_send", lambda self, request: (requests.append(request), send(self, request))
    )

    def step(kv, names):
        return kv.pushpull(names, [torch.full((1 + name % 5,), name - 7.0) for name in names])

    def body(kv):
        kv.init(names, [torch.full((1 + name % 5,), float(name)) for name in names])
        kv.set_optimizer("adam", lr=0.5)
        for stride in (2, 3):
            step(kv, names[::stride])
        requests.clear()
        kv.save_checkpoint(tmp_path)
        saving, expected = len(requests), torch.cat(step(kv, names))
        requests.clear()
        kv.load_checkpoint(tmp_path)
        assert max(saving, sum(one.operations[0].op is Op.LOAD for one in requests)) < 10
        assert torch.equal(torch.cat(step(kv, names)), expected)

    run_job(body, workers=1, servers=2)
