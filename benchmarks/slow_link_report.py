"""The table and the plot of `benchmarks.slow_link`."""

import itertools
import math
import statistics
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from benchmarks.slow_link_plan import DDP, IN_LOCKSTEP, Outcome, Point

# A loss is the mean of this many evaluations in a row.
_SMOOTHED = 3


class Result(NamedTuple):
    """Of one contender and seed."""

    same_steps: Outcome
    longest: Outcome
    """The first run that reached DDP's loss, or else the last that was tried."""


def smoothed(curve: list[Point]) -> list[Point]:
    return [
        point._replace(loss=statistics.mean(one.loss for one in curve[max(0, end - _SMOOTHED) : end]))
        for end, point in enumerate(curve, 1)
    ]


def final_loss(curve: list[Point]) -> float:
    return smoothed(curve)[-1].loss


def seconds_to(curve: list[Point], loss: float) -> float:
    """When the smoothed loss first falls to `loss`, between two of its points. Infinite if it never does."""
    for before, after in itertools.pairwise(smoothed(curve)):
        if after.loss <= loss < before.loss:
            share = (before.loss - loss) / (before.loss - after.loss)
            return before.seconds + share * (after.seconds - before.seconds)
    return math.inf


def table(results: dict[str, list[Result]]) -> list[str]:
    """A cell with several figures has one for each seed. A dash: no run got there."""
    lines = [
        "| method | ms a step | computing | times fewer bytes | loss above DDP's, same samples "
        "| seconds to DDP's loss | times sooner |",
        "|---" * 7 + "|",
    ]
    theirs = [result.longest for result in results[DDP]]
    targets = [final_loss(outcome.curve) for outcome in theirs]
    for name, own in results.items():
        runs = [result.longest for result in own]
        step_ms = statistics.median(1000 * run.curve[-1].seconds / run.curve[-1].step for run in runs)
        seconds = [seconds_to(run.curve, target) for run, target in zip(runs, targets, strict=True)]
        excess = [
            final_loss(one.same_steps.curve) / target - 1 for one, target in zip(own, targets, strict=True)
        ]
        gains = [ddp.curve[-1].seconds / own_s for ddp, own_s in zip(theirs, seconds, strict=True)]
        cells = [
            f"{step_ms:.0f}",
            "" if name in IN_LOCKSTEP else f"{min(run.computing for run in runs):.0%}",
            f"{theirs[0].link_bytes / statistics.median(one.same_steps.link_bytes for one in own):.0f}",
            ", ".join(f"{one:.1%}" for one in excess),
            ", ".join(f"{one:.0f}" if one < math.inf else "-" for one in seconds),
            ", ".join(f"{one:.1f}" if one else "-" for one in gains),
        ]
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return lines


def draw(results: dict[str, list[Result]], path: Path) -> None:
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    for number, (name, own) in enumerate(results.items()):
        for seed, result in enumerate(own):
            _, seconds, losses = zip(*smoothed(result.longest.curve), strict=True)
            axes.plot(seconds, losses, color=f"C{number}", linewidth=1.2, label=None if seed else name)
    axes.axhline(
        statistics.mean(final_loss(one.longest.curve) for one in results[DDP]), color="gray", linewidth=0.8
    )
    axes.set(title="Language model on a slow link: a line for each seed", xlabel="seconds", xscale="log")
    axes.set(ylabel="smoothed held-out loss (gray: DDP's last)", ylim=(None, 2.9))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center")
    figure.savefig(path, dpi=130)
