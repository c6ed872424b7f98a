"""Where a loop's steps are taken to begin: never inside a step, and often enough for a save."""

import random

import pytest

from kvserver.core.worker.step_order import DOUBTFUL_STEPS_MAX, StepOrder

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


def test_a_script_that_ends_its_own_steps_may_push_a_key_twice_in_one():
    order = StepOrder()
    for _ in range(STEPS):
        order.note_end()
        assert not any(order.note_pushes([key]) for key in "abab")
        assert not order.may_be_complete


def test_a_script_that_stops_ending_its_steps_is_still_saved():
    order = StepOrder()
    order.note_end()
    begun = [order.note_pushes([key]) for key in "ab" * (DOUBTFUL_STEPS_MAX + 2)]
    assert any(begun[::2])
    assert not any(begun[1::2])
