"""Where a loop's steps are taken to begin: never inside a step, and often enough for a save."""

import random

import pytest

from kvserver.core.worker.step_order import DOUBTFUL_STEPS_MAX, REPEATS_MAX, StepOrder

STEPS = 400
LOOPS = {
    "the same keys": lambda step, choose: "abc",
    "one key": lambda step, choose: "a",
    "the first key skipped once": lambda step, choose: "abc"[step == 5 :],
    "the first key in every tenth step": lambda step, choose: "abc"[step % 10 > 0 :],
    "the first key in every other step": lambda step, choose: "abc"[step % 2 :],
    "a first key that comes late": lambda step, choose: "abc"[step % 10 < 9 :],
    "a last key that comes late": lambda step, choose: "abc"[: 2 + (step % 10 == 9)],
    "keys skipped at random": lambda step, choose: [
        key for key in "abcde" if key == "c" or step == 0 or choose.random() < 0.7
    ],
    "keys in any order": lambda step, choose: choose.sample("abcde", 5),
    "an order that is reversed for good": lambda step, choose: "abc"[:: 1 if step < 3 else -1],
    "a new key in each step": lambda step, choose: ["a", "b", step],
}


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("seed", range(5))
def test_a_step_is_taken_to_begin_only_where_one_does(loop, seed):
    order, choose, found = StepOrder(), random.Random(seed), [0]
    for step in range(STEPS):
        first, *others = [order.note_pushes([key]) for key in LOOPS[loop](step, choose)]
        assert not any(others), f"step {step} is cut in two"
        found += [step] * first
    gaps = [later - earlier for earlier, later in zip(found, [*found[1:], STEPS], strict=True)]
    assert max(gaps) <= DOUBTFUL_STEPS_MAX + 2


@pytest.mark.parametrize("calls", [["c", "b", "a"], ["b", "c", "a"], ["cba"], ["cb", "a"]], ids=" ".join)
def test_the_order_in_which_keys_were_broadcast_does_not_matter(calls):
    order = StepOrder()
    assert not any(order.note_pushes([key], sets_values=True) for key in "abc")
    for step in range(STEPS):
        assert [order.note_pushes(keys) for keys in calls] == [step > 0] + [False] * (len(calls) - 1)


@pytest.mark.parametrize("later", ["cba", "dabc", "cab"])
def test_a_step_of_one_call_is_found_however_its_keys_change(later):
    order = StepOrder()
    order.note_pushes("abc")
    assert all([order.note_pushes(later) for _ in range(STEPS)][2:])


def test_steps_are_found_in_a_loop_that_deletes_its_last_key():
    order, begun = StepOrder(), []
    for step in range(2 * DOUBTFUL_STEPS_MAX):
        begun += [order.note_pushes([key]) for key in ("a", step)]
        order.forget([step])
    assert any(begun[::2])
    assert not any(begun[1::2])


def test_a_script_that_ends_its_own_steps_may_push_a_key_twice_in_one():
    order = StepOrder()
    for _ in range(STEPS):
        order.note_end()
        assert not any(order.note_pushes([key]) for key in "ab" * 64)
        assert not order.may_be_complete


def test_a_script_that_stops_ending_its_steps_is_still_saved():
    order = StepOrder()
    order.note_end()
    begun = [order.note_pushes([key]) for key in "ab" * (REPEATS_MAX + 2)]
    assert any(begun[::2])
    assert not any(begun[1::2])
