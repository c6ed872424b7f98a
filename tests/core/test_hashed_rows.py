"""A hashed table's parts by themselves, against a dict."""

import math

import numpy as np
import pytest

from kvserver.core.shard.contents import view
from kvserver.core.shard.contents.sums import Contribution
from kvserver.core.shard.contents.tables import eviction, exports, hashed_table
from kvserver.core.shard.contents.tables.admission import Admission
from kvserver.core.shard.contents.tables.first_values import first_values
from kvserver.core.shard.contents.tables.hashed_table import HashedTable
from kvserver.core.shard.contents.tables.row_store import RowStore
from kvserver.core.shard.rounds.undo import Undo
from kvserver.errors import KVStoreError
from kvserver.limits import HASH_BUCKETS
from kvserver.updates import TorchUpdates
from kvserver.wire.data import Op, Open, Pull, Want
from kvserver.wire.keys import ANY_ROWS, Spec
from kvserver.wire.pages import Columns, ScanRequest, ScanStep, unpack_pages
from kvserver.wire.tables import Hashing, buckets_of
from kvserver.wire.update_rules import Rule, checked_settings

EDGES = np.array([-(2**63), -2, -1, 0, 1, 2**63 - 1])
SGD, ADAM = Rule("sgd", checked_settings("sgd", {"lr": 1})), Rule("adam", checked_settings("adam", {}))


def new_table(spare_bytes=lambda: math.inf, dtype="float32", **limits):
    spec = Open(0, 0, HASH_BUCKETS, (), Spec("t", dtype, (ANY_ROWS, 2), True), 0)
    table = HashedTable(spec, TorchUpdates(spare_bytes=spare_bytes))
    table._seed(Hashing(0, 0.0, **limits).pack())
    return table


def train(table, ids, rule=SGD):
    """Under SGD, each row counts its steps."""
    ids = np.unique(np.asarray(ids, np.int64))
    rows = -np.ones((ids.size, 2), table.stored.dtype)
    table.close(
        0,
        HASH_BUCKETS,
        Op.SUM,
        rule,
        Contribution(0, rows, 1.0, False, ids, np.ones(ids.size, np.uint8)),
        None,
        1,
    )


def scan(table, number=1, between=lambda: None, columns=Columns.VALUES, since=0):
    """The answer to the opening, and all pages."""

    def ask(step):
        request = ScanRequest(step, number, columns, since).pack()
        return unpack_pages(table.answer(0, Pull(0, 0, 0, HASH_BUCKETS, 0, 0, 0, Want.SCAN, request), True))

    first, pages = ask(ScanStep.OPEN), []
    while not first and (not pages or any(pages[-1])):
        between()
        pages += ask(ScanStep.NEXT)
    return first, pages


def contents(pages):
    return {
        int(id): {name: array[place].tolist() for name, array in page.arrays.items()}
        for page in pages
        for place, id in enumerate(page.arrays.get("id", ()))
    }


@pytest.mark.parametrize("seed", range(4))
def test_a_store_finds_what_a_dict_would(seed):
    generator, store, slots = np.random.default_rng(seed), RowStore(lambda: math.inf), {}
    pool = np.concatenate([EDGES, np.arange(2, 3000) << 12 * seed])
    for _ in range(60):
        ids = np.unique(generator.choice(pool, generator.integers(1500)))
        found = store.find(ids)
        assert found.tolist() == [slots.get(id, -1) for id in ids.tolist()]
        if generator.random() < 0.6:
            new = store.add(ids[found < 0])
            store.arrays["trained"][new] = 1
            slots.update(zip(ids[found < 0].tolist(), new.tolist(), strict=True))
        else:
            for id in store.remove(found[found >= 0]).tolist():
                del slots[id]
        assert store.count == len(slots) == len(set(slots.values()))
    assert store.end <= pool.size


@pytest.mark.parametrize(
    "limits", [{"max_rows": 50}, {"expire_after_steps": 3}, {"max_rows": 70, "expire_after_steps": 5}]
)
def test_the_least_recently_trained_go_and_exports_add_up(limits, monkeypatch):
    monkeypatch.setattr(eviction, "_CANDIDATES_MIN", 8)
    generator, table, rows, served, since = np.random.default_rng(0), new_table(**limits), {}, {}, 0
    for step in range(1, 150):
        ids = set(generator.integers(-60, 60, generator.integers(30)).tolist() * bool(step % 7))
        train(table, list(ids)) if ids else table.close_empty(0, HASH_BUCKETS, clears=False)
        rows |= {id: (step, rows.get(id, (0, 0))[1] + 1) for id in ids}
        recent = [id for id in rows if rows[id][0] > step - limits.get("expire_after_steps", step)]
        rows = {
            id: rows[id]
            for id in sorted(recent, key=lambda id: (rows[id][0], id))[-limits.get("max_rows", 0) :]
        }
        assert table._count() == len(rows)
        if step % 4 == 0:
            _, pages = scan(table, step, since=since)
            changed = {id: row["value"][0] for id, row in contents(pages).items()}
            assert all(rows[id][0] > since for id in changed)
            dropped = {id for page in pages for id in page.arrays.get("dropped", ())}
            served, since = {id: row for id, row in served.items() if id not in dropped} | changed, step
            assert served == {id: count for id, (_, count) in rows.items()}


def test_an_endless_stream_takes_no_more_room():
    table = new_table(max_rows=500)
    scan(table)
    for first in range(0, 150_000, 1000):
        train(table, range(first, first + 1000))
    assert (table._count(), table._store.end) == (500, 1500)
    assert table._store._index._places.size <= 4096
    assert table._exports._size <= exports._DROPPED_MIN
    assert "has dropped more rows" in scan(table, 2, since=1)[0][0].facts["problem"]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_scan_and_an_undo_see_one_moment_while_training_goes_on(dtype, monkeypatch):
    monkeypatch.setattr(hashed_table, "page_rows", lambda *_: 16)
    monkeypatch.setattr(view, "PAGE_VALUES", 1)
    generator, table = np.random.default_rng(0), new_table(dtype=dtype, max_rows=100)
    train(table, range(90), ADAM)
    before, undo = contents(scan(table, columns=Columns.SAVED)[1]), Undo(table)
    undo.begin(1)

    def go_on():
        train(table, generator.integers(3000, size=700), ADAM if generator.random() < 0.7 else SGD)

    assert contents(scan(table, between=go_on, columns=Columns.SAVED)[1]) == before
    assert contents(scan(table, columns=Columns.SAVED)[1]) != before
    undo.close(back_to=0)
    assert contents(scan(table, columns=Columns.SAVED)[1]) == before


def test_a_full_server_says_so_and_keeps_its_rows():
    spare = [100_000]
    table = new_table(lambda: spare[0])
    train(table, range(1000))
    spare[0] = 0
    with pytest.raises(KVStoreError, match=r"the table is full.* 1,000 rows.*max_rows="):
        train(table, range(100_000))
    assert {row["value"][0] for row in contents(scan(table)[1]).values()} == {1}


def test_counts_are_exact_while_there_is_room_and_fade_when_there_is_none():
    ids = np.arange(3_000_000)
    ids = ids[buckets_of(ids) == 5]
    sketch, few, ones = Admission(5, 1), ids[:100], np.ones(100, np.int32)
    assert [sketch.admits(few, ones * count, 4).sum() for count in (1, 2, 1)] == [0, 0, 100]
    wrongly = sum(
        sketch.admits(part, np.ones(part.size, np.int32), 2).sum() for part in np.array_split(ids[100:], 20)
    )
    assert wrongly < 0.02 * ids.size
    assert not sketch.admits(few, ones, 4).any()


def test_first_values_are_normal_and_follow_from_the_seed_and_the_id():
    values = first_values(np.arange(-20_000, 20_000), 5, 7, 2.0)
    np.testing.assert_allclose([values.mean(), values.std(), (values**4).mean() / 16], [0, 2, 3], atol=0.05)
    assert abs(np.corrcoef([*values[1:].T, values[:-1, 0]]) - np.eye(6)).max() < 0.03
    assert np.array_equal(first_values(np.array([3]), 5, 7, 2.0)[0], values[20_003])
    assert not np.isin(first_values(np.array([3]), 5, 8, 2.0), values[20_003]).any()
