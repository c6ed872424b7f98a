"""Markdown tables of the targets and of every measurement."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from benchmarks.cases import CASES, Case
from benchmarks.results import Record
from benchmarks.targets import MB


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _target_rows(case: Case, records: Sequence[Record]) -> Iterator[Sequence[str]]:
    found = {(record.point, record.contender): record for record in records}
    for target in case.targets:
        bound = f"{target.relation} {target.bound:g}" if target.relation else ""
        if not all(key in found for key in target.inputs):
            if bound:
                yield case.name, target.figure, "", bound, "not run"
            continue
        inputs = [found[key] for key in target.inputs]
        value = target.compute(*inputs)
        remark = " (from separate runs)" if len({record.run for record in inputs}) > 1 else ""
        verdict = ("met" if target.is_met(value) else "**not met**") if bound else ""
        yield case.name, target.figure, f"{value:.3f}{remark}", bound, verdict


def _measurement_row(case: Case, record: Record) -> Sequence[str]:
    limits = [f"{limit_s:.3g}" for limit_s in dict.fromkeys(record.limit_s) if limit_s]
    return (
        f"{case.name}: {record.point}" if record.point else case.name,
        f"{record.contender}, {record.bucket_mb:g} MB buckets" if record.bucket_mb else record.contender,
        f"{record.median_s:.4g}",
        f"{min(record.step_s):.4g} to {max(record.step_s):.4g}",
        str(len(record.step_s)),
        ", ".join(limits),
        f"{record.host_sent_bytes / MB:.0f}",
        f"{record.worker_peak_bytes / MB:.0f}",
        f"{record.server_peak_bytes / MB:.0f}" if record.server_peak_bytes else "",
    )


def markdown(results: Mapping[str, Sequence[Record]]) -> str:
    """`results` has the records of each case to be shown, by its name."""
    cases = [case for case in CASES if case.name in results]
    targets = _table(
        ("case", "figure", "measured", "target", "verdict"),
        (row for case in cases for row in _target_rows(case, results[case.name])),
    )
    times = ("median step, s", "range, s", "steps", "limit, s")
    measurements = _table(
        ("case", "contender", *times, "sent by a host, MB", "worker peak, MB", "server peak, MB"),
        (_measurement_row(case, record) for case in cases for record in results[case.name]),
    )
    runs = sorted({f"- {record.run}" for case in cases for record in results[case.name]})
    return "\n\n".join(["## Targets", targets, "## Measurements", measurements, "## Runs", "\n".join(runs)])
