"""examples/digits_slow_link.py, started as its docstring says, and the sums of its benchmark."""

import math

import pytest

from benchmarks.slow_link_plan import Outcome, Point
from benchmarks.slow_link_report import Result, seconds_to, table
from tests.training.test_examples import figures, launched


@pytest.mark.slow
def test_the_digits_are_learnt_in_blocks_and_the_run_is_saved(tmp_path):
    job = launched("digits_slow_link.py", "--method", "diloco", "--epochs", "5", "--checkpoint", tmp_path)
    accuracies = figures(job, "held-out accuracy")
    assert (len(accuracies), accuracies[-1] >= 90) == (5, True)
    assert f"saved to {tmp_path}" in job.stdout


def test_the_benchmark_finds_where_a_smoothed_curve_first_reaches_the_last_loss_of_ddp():
    def result(seconds, losses, link_bytes):
        curve = [Point(10 * place, seconds * place, loss) for place, loss in enumerate(losses, 1)]
        return [Result(*[Outcome(curve, 0.9, link_bytes)] * 2)]

    results = {"ddp": result(10, [9, 5, 4, 3], 800), "diloco": result(1, [9, 3, 3, 3], 4)}
    assert seconds_to(results["diloco"][0].longest.curve, 2) == math.inf
    assert table(results)[-1] == "| diloco | 100 | 90% | 200 | -25.0% | 4 | 11.4 |"
