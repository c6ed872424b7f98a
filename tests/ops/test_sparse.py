"""Sparse keys, and reading and writing the servers' state."""

import numpy as np
import pytest
import torch

import kvstore
from kvserver.core.shard.contents.tables.row_sums import sum_rows
from kvserver.wire.pages import Columns, Page
from kvstore.ops.stored.calls import refresh, wait_for_rounds
from kvstore.ops.stored.loads import load_pages
from kvstore.ops.stored.scans import scan
from tests.jobs import run_job

ROWS, WIDTH = 30_000, 8


def rows(ids, values, height=ROWS):
    ids = torch.as_tensor(ids, dtype=torch.int64)
    values = torch.as_tensor(values, dtype=torch.float32).reshape(-1, 1).expand(len(ids), WIDTH)
    return torch.sparse_coo_tensor(ids[None], values, (height, WIDTH), check_invariants=False)


def numbered():
    return torch.arange(ROWS * WIDTH, dtype=torch.float32).view(ROWS, WIDTH)


def moved_bytes(kv):
    return sum(link.sent_bytes + link.received_bytes for link in kv._engine.worker.transfers.links.values())


@pytest.mark.parametrize("servers", [1, 3])
def test_a_pull_moves_each_row_once_and_zeroes_the_others(servers):
    def body(kv):
        kv.init("table", numbered(), sparse=True)
        before = moved_bytes(kv)
        dense = kv.row_sparse_pull("table", torch.ones(ROWS, WIDTH), row_ids=[3, 0, 3, ROWS - 1])
        assert moved_bytes(kv) - before == 3 * (8 + 8 + 4 * WIDTH)
        sparse = kv.row_sparse_pull("table", row_ids=torch.tensor([[ROWS - 1, 0], [3, 3]]))
        assert sparse.indices().tolist() == [[0, 3, ROWS - 1]]
        assert torch.equal(sparse.values(), numbered()[[0, 3, ROWS - 1]])
        assert torch.equal(dense, sparse.to_dense())
        assert kv.row_sparse_pull("table", row_ids=[])._nnz() == 0
        (everything,) = kv.row_sparse_pull(["table"], row_ids=[np.arange(ROWS)])
        assert torch.equal(everything.values(), numbered())

    run_job(body, servers=servers)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_push_touches_only_its_rows_and_one_without_rows_counts(deterministic):
    def body(kv):
        kv.init("table", numbered(), sparse=True)
        own = [rows([5, ROWS - 1, 5], [1, 2, 3]), rows([5, 7], [8, 3]), rows([], [])][kv.rank]
        touched = kv.pushpull("table", own, op="mean")
        expected = numbered()
        expected[[5, 7, ROWS - 1]] = torch.tensor([[4.0], [1.0], [2 / 3]])
        assert touched.indices().tolist() == [[5, 7, ROWS - 1]]
        assert torch.equal(touched.values(), expected[[5, 7, ROWS - 1]])
        assert kv.pushpull("table", None, rows([1], [1]))._nnz() == 0
        assert torch.equal(kv.pull("table"), expected)
        assert torch.equal(kv.pushpull("table", numbered()), 3 * numbered())

    run_job(body, workers=3, servers=2, deterministic=deterministic)


def test_optimizers_step_only_the_pushed_rows():
    def body(kv):
        reference = numbered() / ROWS
        optimizer = torch.optim.Adagrad([reference], lr=0.5)
        kv.init("table", reference, sparse=True)
        kv.set_optimizer(optimizer)
        generator = torch.Generator().manual_seed(0)
        for count in (100, 20_000, 1, 100):
            pushes = [
                rows(torch.randint(ROWS, [count], generator=generator), [rank + 1]) for rank in range(2)
            ]
            kv.push("table", pushes[kv.rank])
            reference.grad = (pushes[0] + pushes[1]).to_dense()
            optimizer.step()
        torch.testing.assert_close(kv.pull("table"), reference)

        kv.set_optimizer("adamw", lr=0.5, weight_decay=0)
        kv.push("table", rows([1], [1]))
        kv.set_hyperparameters(weight_decay=1)
        kv.push("table", rows([2], [0]))
        reference[1] -= 0.5
        reference[2] *= 0.5
        torch.testing.assert_close(kv.pull("table"), reference)

    run_job(body, servers=3)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8])
def test_rows_of_rare_and_frequent_ids_add_up_to_the_same_bits_wherever_the_table_is_cut(dtype):
    generator = np.random.default_rng(0)
    ids = generator.permutation(np.repeat(np.arange(20), generator.permutation(20) + 1))
    values = generator.normal(0, 3, (len(ids), 3)).astype(dtype)
    found, total = sum_rows(ids, values)
    assert found.tolist() == list(range(20))
    np.testing.assert_allclose(total, [values[ids == one].sum(0, np.float64) for one in found], atol=1e-4)
    assert all((sum_rows(ids[ids == one], values[ids == one])[1] == total[one]).all() for one in found)


def test_rows_can_be_pulled_in_inference_mode():
    def body(kv):
        kv.init("table", numbered(), sparse=True)
        with torch.inference_mode():
            assert torch.equal(kv.row_sparse_pull("table", row_ids=[2]).values(), numbered()[2:3])

    run_job(body, workers=1)


def test_a_device_list_takes_only_its_rows_of_the_push_buffer():
    def body(kv):
        height = 2**26  # Dense, it would overflow the buffer. Zeros that are never written take no memory.
        kv.init_table("table", (height, WIDTH), std=0)
        if kv.rank == 1:
            kv.barrier()
        for _ in range(3):
            kv.push("table", [rows([1], [1], height), rows([1], [2], height)])
        if kv.rank == 0:
            kv.barrier()
        return kv.row_sparse_pull("table", row_ids=[1]).values().unique().tolist()

    assert run_job(body) == [[6], [6]]


def test_a_seeded_table_does_not_depend_on_the_servers():
    def body(kv):
        kv.init_table("table", (ROWS, 9), seed=7, std=0.5)
        return kv.pull("table")

    local = kvstore.create("local")
    table = body(local)
    local.init_table("other", (ROWS, 9), torch.bfloat16, seed=8)

    assert all(torch.equal(table, theirs) for theirs in run_job(body, servers=3))
    assert table.std() == pytest.approx(0.5, rel=0.01)
    assert len(table.unique(dim=0)) == ROWS
    assert not torch.equal(local.pull("other"), (2 * table).bfloat16())


def test_any_sparse_layout_and_a_device_list_may_introduce_a_table():
    kv, dense = kvstore.create("local"), torch.tensor([[0.0, 2], [0, 0], [3, 4]])
    kv.pushpull("table", [dense.to_sparse(), dense.to_sparse(1)])
    assert kv.row_sparse_pull("table", np.ones((3, 2), "f4"), row_ids=[0, 1]).tolist() == [
        [0, 4],
        [0, 0],
        [0, 0],
    ]


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda kv: kv.row_sparse_pull("table", row_ids=[1, ROWS]), f"row {ROWS} is out of range"),
        (lambda kv: kv.row_sparse_pull("table", row_ids=[-1]), "row -1 is out of range"),
        (lambda kv: kv.row_sparse_pull("table", row_ids=[1.5]), "must be integers"),
        (lambda kv: kv.row_sparse_pull("table"), "must be integers"),
        (lambda kv: kv.push("table", rows([ROWS], [1])), "out of range"),
        (lambda kv: kv.push("table", rows([1], [1], height=5)), r"got sparse float32 of shape \(5, 8\)"),
        (lambda kv: kv.push("dense", rows([1], [1])), "sparse=True"),
        (lambda kv: kv.row_sparse_pull("dense", row_ids=[0]), "sparse=True"),
        (lambda kv: kv.init("dense", numbered(), sparse=True), "got sparse"),
        (lambda kv: kv.init("scalar", torch.ones(()), sparse=True), "needs rows"),
    ],
)
def test_a_refused_call_changes_nothing(call, text):
    kv = kvstore.create("local")
    kv.init("table", numbered(), sparse=True)
    kv.init("dense", numbered())
    with pytest.raises(kvstore.Mismatch, match=text):
        call(kv)
    assert all(torch.equal(value, numbered()) for value in kv.pull(["table", "dense"]))


def test_state_copied_in_parts_to_another_key_goes_on_exactly_as_the_original():
    def body(kv):
        gradient = torch.linspace(-1, 1, 100_000).half()
        kv.init(["a", "b"], [gradient, torch.zeros_like(gradient)])
        kv.set_optimizer("adam")
        kv.push("a", gradient)
        engine, keys = kv._engine, kv._keys.keys
        wait_for_rounds(engine, keys.values())
        pages = scan(engine, [keys["a"]], Columns.SAVED, lambda opened: [page for _, page in opened.pages()])
        for arrays, facts in pages:
            assert (facts["steps"], *arrays) == (1, "value", "master", "exp_avg", "exp_avg_sq")
            for lo in range(0, arrays["value"].size, 30_000):
                part = {name: array[lo : lo + 30_000] for name, array in arrays.items()}
                load_pages(engine, [(keys["b"], Page(part, {**facts, "start": facts["start"] + lo}))])
        refresh(engine, [keys["b"]])
        assert torch.equal(*kv.pushpull(["a", "b"], [-3 * gradient, -3 * gradient]))

    run_job(body, workers=1, servers=3)
