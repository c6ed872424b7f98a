"""Let the contenders of a scenario take turns, and boil their samples down to records."""

import math
import statistics
import sys
from collections.abc import Sequence
from dataclasses import asdict

from benchmarks import limits
from benchmarks.job import JobFailed, Outcome, run_job
from benchmarks.results import Record
from benchmarks.scenario import CONTENDERS, Scenario

LOSSES_COMPARED = 20  # Over many more steps, rounding alone could part two runs.


def measure(point: str, scenario: Scenario, contenders: Sequence[str], turns: int, run: str) -> list[Record]:
    """Each turn is a fresh job on fresh hosts, for each contender and each of its bucket sizes."""
    outcomes: dict[str, dict[float | None, list[Outcome]]] = {name: {} for name in contenders}
    first: Outcome | None = None
    for _ in range(turns):
        for name in contenders:
            for bucket_mb in scenario.buckets_mb if CONTENDERS[name].bucketed else (None,):
                outcome = run_job(scenario, CONTENDERS[name], bucket_mb)
                outcomes[name].setdefault(bucket_mb, []).append(outcome)
                first = first or outcome
                if scenario.real_compute:
                    check_same_losses(first, outcome, name)
                label = f"{name}, {bucket_mb:g} MB buckets" if bucket_mb else name
                steps = " ".join(f"{step_s:.4g}" for step_s in _step_s(scenario, [outcome])[:12])
                steps += f"; the readers got {outcome.readers_bytes / 1e6:,.0f} MB" * bool(
                    outcome.readers_bytes
                )
                print(f"  {label:<28}{steps}", file=sys.stderr, flush=True)
    return [_record(point, name, run, scenario, by_bucket) for name, by_bucket in outcomes.items()]


def check_same_losses(expected: Outcome, outcome: Outcome, name: str) -> None:
    """A real model has no result worked out by hand, so the contenders check one another."""
    for rank, pair in enumerate(zip(expected.samples, outcome.samples, strict=True)):
        for step, (theirs, ours) in enumerate(list(zip(*pair, strict=True))[:LOSSES_COMPARED]):
            if not math.isclose(ours["loss"], theirs["loss"], abs_tol=1e-4):
                raise JobFailed(
                    f"{name}, rank {rank}, step {step}: expected loss {theirs['loss']}, got {ours['loss']}"
                )


def _step_s(scenario: Scenario, outcomes: Sequence[Outcome], figure: str = "step_s") -> list[float]:
    # Without a barrier a worker's long step is followed by a short one, so maxima would add up to too much.
    combine = statistics.fmean if scenario.workload in ("training", "script") else max
    return [
        combine([sample[figure] for sample in step])
        for outcome in outcomes
        for step in list(zip(*outcome.samples, strict=True))[scenario.warmup :]
        if figure in step[0]
    ]


def _record(
    point: str, name: str, run: str, scenario: Scenario, by_bucket: dict[float | None, list[Outcome]]
) -> Record:
    medians = {bucket: statistics.median(_step_s(scenario, turns)) for bucket, turns in by_bucket.items()}
    best = min(medians, key=medians.__getitem__)
    outcomes = by_bucket[best]
    workers = [samples for outcome in outcomes for samples in outcome.samples]
    # The limit is that of unpacked float32 on the wire.
    exact = CONTENDERS[name].compression == "none" and not scenario.autocast
    limit_s = [limits.limit_s(scenario, step) if exact else 0 for step in range(scenario.steps)]

    def bytes_a_step(counter: str) -> float:
        most = max(
            w[-1][counter] - (w[scenario.warmup - 1][counter] if scenario.warmup else 0) for w in workers
        )
        return most / scenario.steps

    def typical(figure: str) -> float:
        return statistics.median(
            sample.get(figure, math.nan) for w in workers for sample in w[scenario.warmup :]
        )

    return Record(
        point=point,
        contender=name,
        run=run,
        scenario=asdict(scenario),
        model_bytes=int(workers[0][0].get("model_bytes") or limits.model_bytes(scenario)),
        bucket_mb=best,
        median_s_by_bucket={f"{bucket:g}": median for bucket, median in medians.items() if bucket},
        step_s=_step_s(scenario, outcomes),
        limit_s=limit_s * len(outcomes),
        urgent_s=_step_s(scenario, outcomes, "urgent_s"),
        host_sent_bytes=bytes_a_step("sent_bytes"),
        host_received_bytes=bytes_a_step("received_bytes"),
        worker_peak_bytes=max(w[-1]["peak_bytes"] for w in workers),
        worker_growth_bytes=max(w[-1]["now_bytes"] - w[len(w) // 10]["now_bytes"] for w in workers),
        server_peak_bytes=max(outcome.server_peak_bytes for outcome in outcomes),
        workers_cpu_s=typical("cpu_s") * scenario.workers,
        servers_cpu_s=typical("servers_cpu_s"),
        thread_s=statistics.median(_step_s(scenario, outcomes, "thread_s") or [math.nan]),
        server_thread_s=typical("server_thread_s"),
        gpu_peak_bytes=max(w[-1].get("gpu_peak_bytes", math.nan) for w in workers),
    )
