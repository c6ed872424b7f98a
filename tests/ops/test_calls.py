"""What each call returns and stores, with MXNet's reference values."""

import collections
import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import kvstore
from tests.jobs import PATIENCE_S
from tests.tensors import LARGE, full, ramp, same, triangle

sizes = pytest.mark.parametrize("size", [3, LARGE])


@sizes
def test_init_stores_the_value_of_rank_0_and_keeps_it(kv, size):
    kv.init(3, ramp(size) + kv.rank)
    same(kv.pull(3), ramp(size))
    kv.init(3, full(9, size))
    same(kv.pull(3), ramp(size))


def test_a_key_that_only_rank_0_initialised_is_there_for_all(kv):
    if kv.is_main:
        kv.init("w", ramp(2, 3))
    kv.barrier()
    same(kv.pull("w"), ramp(2, 3))


@sizes
def test_four_devices_of_ones_replace_the_value_by_4n(kv, size):
    kv.init(3, full(1, size))
    for _ in range(2):
        devices = [full(1, size) for _ in range(4)]
        assert kv.push(3, devices) is None
        outs = [full(0, size) for _ in range(4)]
        assert kv.pull(3, outs) is outs
        for device, out in zip(devices, outs, strict=True):
            same(device, 1)
            same(out, 4 * kv.num_workers)


def test_a_repeated_key_is_a_device_list(kv):
    outs = [full(0) for _ in range(3)]
    kv.pushpull([3, 5, 3], [full(1), full(10), full(2)], outs)
    assert [out[0] / kv.num_workers for out in outs] == [3, 10, 3]
    assert [out[0] / kv.num_workers for out in kv.pull([5, 3, 5])] == [10, 3, 10]


@sizes
def test_broadcast_stores_the_value_of_rank_0_each_time(kv, size):
    for turn in range(3):
        outs = [full(0, size), full(0, size)]
        assert kv.broadcast([3, 3], ramp(size) + turn + 10 * kv.rank, outs) is outs
        for out in (*outs, kv.pull(3)):
            same(out, ramp(size) + turn)
    same(kv.broadcast(3, full(7, size) if kv.is_main else None, full(0, size)), 7)


@sizes
def test_pushpull_works_in_place_or_into_out(kv, size):
    value, out = ramp(size) * (kv.rank + 1), full(0, size)
    assert kv.pushpull("new", value, out) is out
    same(value, ramp(size) * (kv.rank + 1))
    assert kv.pushpull("new", value) is value
    same(out, ramp(size) * triangle(kv))
    same(value, out)


def test_keys_of_both_kinds_mix_and_differ(kv):
    keys = [3, "3", -1, 2**63, "", " 3", "größe/層\n", "=1+1", np.int64(4)]
    kv.init(keys, [full(place) for place in range(len(keys))])
    assert [kv.pull(key)[0] for key in keys] == list(range(len(keys)))
    same(kv.pull(4), 8)


def test_a_list_of_keys_takes_mixed_sizes_dtypes_and_priorities(kv):
    def tensors(factor):
        shapes = [(1,), (4096,), (4097,), (LARGE,), (0,), (), *[(7, 11)] * 400]
        dtypes = (torch.float32, torch.int64, torch.float64)
        return [(ramp(*shape, dtype=dtypes[i % 3]) + i) * factor for i, shape in enumerate(shapes)]

    values = tensors(kv.rank + 1)
    # Each rank cuts its runs of small keys elsewhere.
    priorities = [-(i % (kv.rank + 2)) for i in range(len(values))]
    assert kv.pushpull(range(len(values)), values, priority=priorities) is values
    same(values, tensors(triangle(kv)))
    same(kv.pull(list(range(len(values)))[::-1]), values[::-1])


def test_lists_of_no_keys_and_of_one(kv):
    kv.init([], [])
    kv.push([], [])
    assert kv.pull([]) == kv.pushpull([], [], async_op=True).wait() == []
    kv.init(["one"], [full(1)])
    same(kv.pull(["one"]), [full(1)])


@sizes
def test_keys_are_matched_by_name_and_not_by_order(kv, size):
    kv.init(["a", "b"], [full(0, size), full(0, size)])
    values = {"a": full(1, size), "b": full(10, size)}
    for key in sorted(values, reverse=kv.rank == 1):
        kv.push(key, values[key])
    same(kv.pull("a"), kv.num_workers)
    same(kv.pull("b"), 10 * kv.num_workers)


@sizes
def test_weights_give_a_weighted_sum_or_mean(kv, size):
    weight = kv.rank + 1
    squares = sum(n * n for n in range(1, kv.num_workers + 1))
    same(kv.pushpull("w", full(weight, size), weight=weight), squares)
    same(kv.pushpull("w", full(weight, size), op="mean"), triangle(kv) / kv.num_workers)
    handle = kv.pushpull("w", full(weight, size), op="mean", weight=weight / 2, async_op=True)
    same(handle.wait(), squares / triangle(kv))
    assert handle.weight == triangle(kv) / 2
    assert handle.has_data is True


@sizes
def test_none_counts_as_zeros_and_weight_0_abstains(kv, size):
    kv.init("w", full(5, size))
    for sender in range(kv.num_workers):
        sends = kv.rank == sender
        kv.push("w", full(6, size) if sends else None, op="mean")
        same(kv.pull("w"), 6 / kv.num_workers)
        value = full(8 if sends else float("nan"), size)
        same(kv.pushpull("w", value, op="mean", weight=3 * sends), 8)


@sizes
def test_a_round_without_data_is_zeros_or_if_all_abstain_from_a_mean_changes_nothing(kv, size):
    kv.init("w", ramp(size))
    handle = kv.pushpull("w", full(1, size), op="mean", weight=0, async_op=True)
    same(handle.wait(), ramp(size))
    assert (handle.weight, handle.has_data) == (0, False)
    handle = kv.pushpull("w", None, full(1, size), async_op=True)
    same(handle.wait(), 0)
    assert (handle.weight, handle.has_data) == (kv.num_workers, False)


@sizes
def test_a_pull_binds_to_the_latest_push_before_it(kv, size):
    kv.init("w", full(-1, size))
    pulls = [kv.pull("w", async_op=True)]
    for turn in range(8):
        kv.push("w", full(turn, size), priority=turn % 3, async_op=True)
        pulls.append(kv.pull("w", priority=-turn % 4, async_op=True))
    same(
        [pull.wait() for pull in pulls], [full(-1, size), *(full(t * kv.num_workers, size) for t in range(8))]
    )


@sizes
def test_a_blocking_push_runs_ahead_and_frees_its_value(kv, size):
    kv.init("w", full(0, size))
    value, pulls = full(0, size), []
    if not kv.is_main:
        kv.barrier()
    for turn in range(50):
        kv.push("w", value.fill_(turn))
        pulls.append(kv.pull("w", async_op=True))
    value.fill_(-1)
    if kv.is_main:
        kv.barrier()
    for turn, pull in enumerate(pulls):
        same(pull.wait(), turn * kv.num_workers)


def test_a_key_that_waits_holds_up_no_other(kv):
    kv.init(["late", "other"], [full(0, LARGE), full(0, LARGE)])
    if not kv.is_main:
        same(kv.pushpull("other", full(1, LARGE)), kv.num_workers)
    handles = [kv.pushpull("late", full(1, LARGE), priority=9, async_op=True) for _ in range(3)]
    if kv.is_main:
        same(kv.pushpull("other", full(1, LARGE)), kv.num_workers)
    kv.wait()
    assert all(handle.is_completed() for handle in handles)


def test_a_handle_completes_only_when_all_have_pushed(kv):
    called = queue.Queue()
    value = full(1)
    if not kv.is_main:
        kv.barrier()
    handle = kv.pushpull("w", value, async_op=True)
    assert isinstance(handle, kvstore.Handle)
    handle.add_done_callback(lambda done: called.put((done, done.is_completed(), value.clone())))
    if kv.is_main:
        assert handle.is_completed() == (not called.empty()) == (kv.num_workers == 1)
        kv.barrier()
    done, completed, seen = called.get(timeout=PATIENCE_S)
    assert done is handle
    assert completed
    same(seen, kv.num_workers)
    assert handle.wait() is handle.wait() is value
    handle.add_done_callback(called.put)
    assert called.get_nowait() is handle


def test_the_handle_of_a_list_has_an_outcome_for_each_key(kv):
    kv.init(["a", "b"], [full(0), full(0)])
    handle = kv.push(["a", "b"], [full(1), None], weight=2, async_op=True)
    assert handle.wait() is None
    assert handle.weight == [2 * kv.num_workers] * 2
    assert handle.has_data == [True, False]


def test_scopes_have_keys_and_collective_calls_of_their_own(kv):
    scopes = [kv, kv.scope("a"), kv.scope("a").scope("b"), kv.scope("a/b")]
    for place, scope in enumerate(scopes):
        scope.init("w", full(place, place + 1))
    order = range(len(scopes))[:: -1 if kv.rank % 2 else 1]
    sums = {place: scopes[place].all_reduce(full(place), async_op=True) for place in order}
    for place, scope in enumerate(scopes):
        same(scope.pull("w"), full(place, place + 1))
        same(sums[place].wait(), place * kv.num_workers)
        assert (scope.rank, scope.num_workers, scope.type) == (kv.rank, kv.num_workers, kv.type)
    with kv.scope("a") as again:
        same(again.pull("w"), full(1, 2))
    same(kv.pull("w"), full(0, 1))


def test_waiting_in_a_scope_ignores_other_scopes(kv):
    if not kv.is_main:
        kv.barrier()
    outer = kv.pushpull("w", full(1), async_op=True)
    kv.scope("idle").wait()
    if kv.is_main:
        kv.barrier()
    inner = kv.scope("inner").pushpull("w", full(1, LARGE), async_op=True)
    kv.wait()
    assert outer.is_completed()
    assert inner.is_completed()


@sizes
def test_all_reduce_has_four_ops(kv, size):
    n = kv.num_workers
    for op, factor in {"sum": triangle(kv), "mean": (n + 1) / 2, "max": n, "min": 1}.items():
        value = ramp(size) * (kv.rank + 1)
        assert kv.all_reduce(value, op) is value
        same(value, ramp(size) * factor)
    same(kv.all_reduce(torch.tensor(2**60 + kv.rank), "max"), torch.tensor(2**60 + n - 1))


def test_all_reduces_of_one_shape_keep_their_order(kv):
    handles = [kv.all_reduce(full(turn), ("sum", "max")[turn % 2], async_op=True) for turn in range(20)]
    for turn, handle in enumerate(handles):
        same(handle.wait(), turn * (1 if turn % 2 else kv.num_workers))


def test_objects_arrive_as_they_were(kv):
    def thing(rank):
        return {
            rank: [None, True, 1.5, -(10**40), 2j, b"\xff", "\udc80é"],
            (1, ("a",)): {frozenset({rank}), 3},
            "1": (),
        }

    everyone = kv.all_gather_object(thing(kv.rank))
    assert everyone == [thing(rank) for rank in range(kv.num_workers)]
    assert everyone[0][0][1] is True
    assert kv.broadcast_object(thing(0) if kv.is_main else object()) == thing(0)
    subclasses = [torch.Size([2]), collections.Counter("aa"), np.float32(0.5), np.bool_(True), np.str_("s")]
    arrived = kv.broadcast_object(subclasses)
    assert arrived == [(2,), {"a": 2}, 0.5, True, "s"]
    assert list(map(type, arrived)) == [tuple, dict, float, bool, str]


def test_threads_share_a_store(kv):
    def train(key):
        size = (3, LARGE)[key % 2]
        for turn in range(15):
            same(kv.pushpull(key, full(key + turn, size), priority=-key), (key + turn) * kv.num_workers)
            same(kv.scope(str(key)).all_reduce(full(key)), key * kv.num_workers)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(train, range(4)))


def test_threads_may_introduce_one_key_together(kv):
    def use(_):
        kv.init("w", ramp(LARGE) + kv.rank)
        return kv.pull("w")

    with ThreadPoolExecutor(4) as pool:
        same(list(pool.map(use, range(4))), [ramp(LARGE)] * 4)


def test_every_worker_knows_its_place(kv):
    places = kv.all_gather_object((kv.rank, kv.local_rank, kv.is_main))
    assert places == [(rank, rank, rank == 0) for rank in range(kv.num_workers)]
    assert f"rank {kv.rank} of {kv.num_workers}" in repr(kv)
