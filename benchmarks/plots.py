"""Plots of the records. Points are medians, and whiskers span all steps."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.results import Record

STEP = "seconds a step (lower is better)"
LIMIT_STYLE = "k--"


def _colour(contender: str) -> str:
    if contender.startswith("kvstore"):
        return "tab:blue" if contender == "kvstore" else "lightsteelblue"
    return "tab:gray" if contender.startswith("mxnet") else "tab:orange"


def _lines(
    axes: Axes,
    records: Sequence[Record],
    x_of: Callable[[Record], float],
    y_of: Callable[[Record, float], float] = lambda record, step_s: step_s,
) -> None:
    records = sorted(records, key=x_of)
    for contender in dict.fromkeys(record.contender for record in records):
        own = [record for record in records if record.contender == contender]
        xs, colour = list(map(x_of, own)), _colour(contender)
        axes.plot(xs, [y_of(r, r.median_s) for r in own], "o-", color=colour, label=contender)
        ends = [[y_of(record, end(record.step_s)) for record in own] for end in (min, max)]
        axes.vlines(xs, ends[0], ends[1], color=colour)
    if limited := [record for record in records if record.limit_s[0]]:
        axes.plot(list(map(x_of, limited)), [r.limit_s[0] for r in limited], LIMIT_STYLE, label="limit")
    axes.set_xscale("log")
    axes.set_xticks(list(map(x_of, records)), [record.point for record in records])
    axes.set_xticks([], minor=True)
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    if records:
        axes.legend()


def link_rate(axes: Axes, records: Sequence[Record]) -> None:
    plain = [r for r in records if not (r.scenario["delay_ms"] or r.scenario["colocated"])]
    _lines(axes, plain, lambda r: r.scenario["rate_mbit"])
    title = "ResNet-50 shapes, 4 workers and 4 dedicated servers\nemulated compute equal to wire time"
    axes.set(title=title, xlabel="link rate", ylabel=STEP)


def scaling(axes: Axes, records: Sequence[Record]) -> None:
    _lines(axes, records, lambda record: record.scenario["hosts"])
    title = (
        "ResNet-50 shapes, 500 Mbit, a dedicated server for each worker\nemulated compute equal to wire time"
    )
    axes.set(title=title, ylabel=STEP)


def tensor_size(axes: Axes, records: Sequence[Record]) -> None:
    _lines(axes, records, lambda r: r.model_bytes, lambda r, step_s: r.model_bytes / step_s / 1e6)
    axes.set_yscale("log")
    axes.autoscale(axis="y")
    axes.set(title="Summing one tensor, 2 workers on one host", ylabel="MB/s (higher is better)")


def ablations(axes: Axes, records: Sequence[Record]) -> None:
    records = sorted(records, key=lambda record: record.median_s)
    names = [record.contender for record in records]
    axes.barh(names, [record.median_s for record in records], color=list(map(_colour, names)))
    axes.hlines(names, [min(r.step_s) for r in records], [max(r.step_s) for r in records], color="black")
    for row, record in enumerate(records):
        axes.text(0, row, f"  {record.median_s:.2f}", verticalalignment="center")
    axes.axvline(records[0].limit_s[0], color="black", linestyle="--")
    title = "ResNet-50 shapes, 500 Mbit, 4 dedicated servers\n1.7 s of emulated compute; dashed: the limit"
    axes.set(title=title, xlabel=STEP)


PLOTS = {
    "link-rate": link_rate,
    "scaling": scaling,
    "tensor-size": tensor_size,
    "training-dedicated": ablations,
}


def draw(results: Mapping[str, Sequence[Record]], folder: Path) -> None:
    """Write CASE.png for each case that has both a plot and records."""
    for case, plot in PLOTS.items():
        if results.get(case):
            figure = Figure(figsize=(7, 4.2), layout="constrained")
            plot(figure.subplots(), results[case])
            figure.savefig(folder / f"{case}.png", dpi=130)
