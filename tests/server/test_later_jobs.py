"""What a later job on a persistent store gets of the tables that an earlier one has left."""

import numpy as np
import pytest

import kvstore
from kvstore import Embedding
from tests.server.test_persistent import Store


def push(kv, ids):
    kv.push("t", kvstore.Rows(np.array(ids), np.ones((len(ids), 2), np.float32)))
    return kv.num_rows("t")


def test_a_later_jobs_limits_apply_to_a_table_that_exists(site):
    def job(*pushes, **limits):
        def body(kv):
            kv.init_table("t", (None, 2), seed=len(limits), **limits)
            return [push(kv, ids) for ids in pushes]

        first, second = store.job(body)
        assert first == second
        return first

    def first_values(kv):
        return kv.read_rows("t", [-1]).tolist()

    store = Store(site, servers=2)
    assert job(range(1000)) == [1000]
    before = store.client(first_values)
    assert job([0], max_rows=100) == [100]
    assert job([0, 1], [2], expire_after_steps=1) == [2, 1]
    assert job([5], [5], min_count=3) == [1, 2]
    assert job(range(200), std=1.0) == [200]
    assert store.client(first_values) == before


def test_an_unnamed_table_passes_only_to_the_code_that_made_it(site, tmp_path):
    def train(kv):
        return Embedding(None, 2, kv=kv).name

    def unrelated(kv):
        with pytest.raises(kvstore.Mismatch, match=r"'table#1' from an earlier job, where train in"):
            Embedding(None, 2, kv=kv)

    store = Store(site, f"--data-dir={tmp_path}")
    assert store.job(train) == store.job(train) == ["table#1"] * 2
    store.stop()
    store = Store(site, f"--data-dir={tmp_path}")
    store.job(unrelated)
    assert store.job(lambda kv: Embedding(None, 2, kv=kv, name="table").name) == ["table#1"] * 2
    store.client(lambda kv: kv.scope("table#1").delete("weight"))
    assert store.job(lambda kv: Embedding(None, 3, kv=kv).num_rows()) == [0, 0]
