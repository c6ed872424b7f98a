"""examples/digits_slow_link.py, started as its docstring says, and the sums of its benchmark."""

import math

import pytest

from benchmarks.slow_link import Point, reaching, text_table
from tests.training.test_examples import figures, launched


@pytest.mark.slow
def test_the_digits_are_learnt_in_blocks_and_the_run_is_saved(tmp_path):
    job = launched("digits_slow_link.py", "--method", "diloco", "--epochs", "5", "--checkpoint", tmp_path)
    accuracies = figures(job, "held-out accuracy")
    assert (len(accuracies), accuracies[-1] >= 90) == (5, True)
    assert f"saved to {tmp_path}" in job.stdout


def test_the_benchmark_finds_where_a_curve_first_reaches_the_last_loss_of_ddp():
    ddp = [Point(0, 0, 6), Point(10, 20, 2)]
    quick = [Point(0, 0, 6), Point(10, 1, 3), Point(20, 3, 1), Point(30, 4, 3)]
    assert reaching(quick, 2) == (15, 2, 2)
    assert reaching(quick, 0.5).seconds == math.inf
    assert text_table([{"ddp": ddp, "4bit": quick}])[-1] == "| 4bit | 133 | 3.00 | 2.0 | 10.0 |"
