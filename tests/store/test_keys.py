"""Listing, describing and deleting keys, as a worker."""

import numpy as np
import pytest
import torch

import kvstore
from tests.jobs import Job, run_job, successes

SIZES = {"small": 3, 7: 500_000}


def test_a_scope_lists_its_own_keys_and_models(local):
    local.init(["w", 3], [torch.zeros(2, 5), np.zeros(4, np.int8)])
    local.scope("inner").init_table("rows", (10, 4), "float16")
    local.all_reduce(torch.ones(1))
    local.publish("policy", {"w": torch.ones(2)})
    assert (local.keys(), local.scope("inner").keys()) == (["w", 3, "policy"], ["rows"])
    assert [key in local for key in ("w", 3, "3", "policy", "rows")] == [True, True, False, True, False]
    assert local.info("w") == kvstore.KeyInfo("w", (), 40, "float32", (2, 5))
    assert local.scope("inner").info("rows") == ("rows", ("inner",), 80, "float16", (10, 4), True, None)
    assert local.info("policy").version == 1
    with pytest.raises(kvstore.UnknownKey, match="key 'rows' does not exist"):
        local.info("rows")


def test_deleting_an_unknown_key_deletes_nothing(local):
    local.init("w", torch.ones(2))
    with pytest.raises(kvstore.UnknownKey, match="'typo' does not exist"):
        local.delete(["w", "typo"])
    assert local.pull("w").tolist() == [1, 1]


def test_a_page_is_freed_with_its_last_key(local):
    segments = local._engine._shard.segments
    local.init(["a", "b", "large"], [torch.ones(2), torch.full((2,), 2.0), torch.ones(10_000)])
    local.delete(["a", "large"])
    assert (len(segments), local.pull("b").tolist()) == (1, [2, 2])
    local.delete("b")
    assert not segments


@pytest.mark.parametrize("options", [{}, {"type": "dist_async"}], ids=str)
def test_a_deleted_key_can_be_made_anew_and_has_no_past(options):
    def body(kv):
        kv.set_optimizer("sgd", lr=1.0, momentum=0.9)
        for turn in range(1, 4):
            for name, size in SIZES.items():
                kv.init(name, torch.full((size + turn,), float(turn)))
                assert kv.get_optimizer_state(name) == {}
                kv.barrier()
                kv.push(name, torch.ones(size + turn))
            kv.delete(list(SIZES))
            assert kv.keys() == []
            with pytest.raises(kvstore.UnknownKey):
                kv.pull("small")
            kv.barrier()

    run_job(body, servers=2, **options)


def test_workers_that_delete_different_keys_are_told_and_go_on():
    def body(kv):
        kv.init([0, 1], [torch.ones(1)] * 2)
        with pytest.raises(kvstore.Mismatch, match=r"passed \[\d\], but rank \d passed"):
            kv.delete(kv.rank)
        return kv.keys()

    assert run_job(body) == [[0, 1]] * 2


def test_deleting_makes_room_under_a_memory_limit(site):
    _, address = site.serve("--bind=127.0.0.1:0", "--workers=1", "--max-memory=200M")

    def body():
        with kvstore.create(address=address) as kv:
            for name in range(4):
                kv.init(name, np.zeros(8_000_000, np.float32))
                with pytest.raises(kvstore.KVStoreError, match="does not fit"):
                    kv.init("second", np.zeros(8_000_000, np.float32))
                kv.delete(name)

    successes([site.spawn(body).outcome()])


def test_in_an_elastic_job():
    def body(kv):
        kv.init("w", torch.ones(100_000))
        kv.delete("w")
        kv.next_step()
        return kv.pushpull("w", torch.ones(2)).tolist()

    with Job(2, workers_min=1) as job:
        assert successes([worker.outcome() for worker in job.start(body)]) == [[2, 2]] * 2
