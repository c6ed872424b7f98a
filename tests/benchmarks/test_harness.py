"""The benchmark's own logic: its limits, its checks of values, and its verdicts."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks import limits, network, plots, report, results
from benchmarks.cases import CASES
from benchmarks.job import JobFailed, Outcome, run_job
from benchmarks.runner import check_same_losses, measure
from benchmarks.scenario import CONTENDERS, Scenario
from benchmarks.workers import emulated
from benchmarks.workers.values import Values, WrongValues
from kvstore.cli.model_shapes import Layer

needs_namespaces = pytest.mark.skipif(not network.available(), reason="needs root or `unshare -Urn`")

TIED = [Layer({"tied": (4000, 3)}, 0), Layer({}, 1), Layer({"weight": (3, 3), "tied": (4000, 3)}, 2)]


def record(contender, step_s, point="", run="first", **fields):
    defaults = {
        "scenario": {"rate_mbit": 500, "delay_ms": 0, "hosts": 4, "colocated": False},
        "model_bytes": 10**8,
        "bucket_mb": None,
        "median_s_by_bucket": {},
        "limit_s": [1.0] * len(step_s),
        "urgent_s": [0.1],
        "host_sent_bytes": 1,
        "worker_peak_bytes": 1,
        "worker_growth_bytes": 0,
        "server_peak_bytes": 1,
    }
    return results.Record(point, contender, run, step_s=step_s, **defaults | fields)


@pytest.mark.parametrize(
    ("layout", "seconds"),
    [
        ({"dedicated": 4}, 1.71),
        ({"dedicated": 1}, 6.84),
        ({"colocated": True}, 2.57),
        ({"colocated": True, "dedicated": 2}, 2.05),
        ({"colocated": True, "dedicated": 6}, 1.71),
        ({"colocated": True, "hosts": 2, "workers_per_host": 2}, 1.71),
    ],
)
def test_limits_of_resnet50_at_500_mbit(layout, seconds):
    assert limits.limit_s(Scenario("exchange", **layout)) == pytest.approx(seconds, abs=0.005)


def test_each_rate_of_a_schedule_is_judged_against_its_own_limit():
    scenario = Scenario("training", rate_mbit=1000, later_rates_mbit=(100,), steps=4)
    assert [scenario.rate_of_step(step) for step in range(-1, 5)] == [1000] * 3 + [100] * 3
    assert record("kvstore", [1, 1, 1, 15], limit_s=[1, 1, 1, 10]).times_limit == 1.5


def test_sums_are_checked_for_position_and_step():
    values = Values([10], workers=2)
    first, second = np.empty((2, 10), np.float32)
    values.fill([first], rank=0, step=3)
    values.fill([second], rank=1, step=3)
    values.check_sums([first + second], step=3)
    for array, step in ((first + second, 4), (np.roll(first + second, 1), 3), (2 * first, 3)):
        with pytest.raises(WrongValues):
            values.check_sums([array], step)


@pytest.mark.parametrize("adam", [False, True])
@pytest.mark.parametrize("stale", [False, True])
def test_the_emulated_model_notices_a_forward_pass_that_ran_before_the_update(stale, adam):
    model = emulated.EmulatedModel(TIED, compute_s=0, rank=0, adam=adam)
    optimizer = model.optimizer()
    norms = []
    loss = model(model.batch())
    for _ in range(3):
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), model.unit_norm / 2).item())
        early = model(model.batch()) if stale else None
        optimizer.step()
        optimizer.zero_grad()
        loss = early if stale else model(model.batch())
    scales = [min(1, model.unit_norm / 2 / norm) for norm in norms]
    if stale:
        with pytest.raises(WrongValues, match="tied: the forward passes read"):
            model.check(1, scales)
    else:
        assert model.check(1, scales) == pytest.approx(norms, rel=1e-4)


def test_sleeps_make_up_for_overshoot_but_not_for_waits(monkeypatch):
    class LateClock:
        now = 0.0

        def perf_counter(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds + 0.25

    monkeypatch.setattr(emulated, "time", clock := LateClock())
    pacer = emulated.Pacer()
    for _ in range(100):
        clock.now += 2  # A wait for a parameter.
        pacer.finish(clock.now, 1)
    assert clock.now == 100 * (2 + 1) + 0.25


def test_contenders_must_reach_the_same_losses():
    expected = Outcome([[{"loss": 2.0}, {"loss": 1.0}]], 0)
    with pytest.raises(JobFailed, match="ddp, rank 0, step 1"):
        check_same_losses(expected, Outcome([[{"loss": 2.0}, {"loss": 1.01}]], 0), "ddp")


def test_separate_runs_merge_and_the_table_says_so(tmp_path):
    case = "exchange-dedicated"
    results.merge(tmp_path, case, [record("kvstore", [9.0]), record("gloo", [3.0])])
    results.merge(tmp_path, case, [record("kvstore", [1.9, 2.0, 7.0], run="second")])
    table = report.markdown({case: results.load(tmp_path, case), "one-host": []})
    assert "times that of gloo | 1.500 (from separate runs) | ≥ 1.4 | met |" in table
    assert "share of the limit | 0.500 | ≥ 0.95 | **not met** |" in table
    assert "| one-host | speed, times that of gloo |  | ≥ 1.2 | not run |" in table


def test_a_full_run_settles_every_target_and_draws_every_plot(tmp_path):
    full = {
        case.name: [record(name, [1.5], point) for point in case.points for name in case.contenders]
        for case in CASES
    }
    assert {name for case in CASES for name in case.contenders} == set(CONTENDERS)
    targets = report.markdown(full).split("## Measurements")[0]
    assert "not run" not in targets
    assert targets.count("\n| ") == 2 + sum(len(case.targets) for case in CASES)
    plots.draw(full, tmp_path)
    assert {path.stem for path in tmp_path.glob("*.png")} == set(plots.PLOTS)


@needs_namespaces
def test_a_job_moves_the_model_once_over_each_link(tmp_path):
    scenario = Scenario("exchange", "4x250000", light=True, hosts=2, dedicated=2, steps=2)
    results.merge(tmp_path, "case", measure("", scenario, ["kvstore-unpacked"], turns=1, run="test"))
    (saved,) = json.loads((tmp_path / "case.json").read_text())
    assert len(saved["step_s"]) == 2
    assert saved["host_sent_bytes"] == pytest.approx(4_000_000, rel=0.1)
    assert saved["server_peak_bytes"] > 0


@needs_namespaces
def test_a_failing_worker_fails_the_job_with_its_log():
    scenario = Scenario("exchange", "1x1", light=True, hosts=1, dedicated=1)
    with pytest.raises(JobFailed, match=r"(?s)worker0 failed.*No module named .*nonesuch"):
        run_job(replace(scenario, workload="nonesuch"), CONTENDERS["kvstore"], None)
