"""Loss against wall time on a slow link, and what each method costs in accuracy on the digits.

Two hosts, joined at 50 Mbit, each run a worker, and for kvstore a server too. They really train the model of
examples/language_model.py ("text") or of examples/digits.py ("digits", on an unshaped link), from the same
weights and on the same batches under every contender. Each seed is one job, and is saved by itself. The
tables and the plot cover all seeds in the folder.

Needs Linux, and root or `unshare -Urn python -m benchmarks.slow_link`.
"""

import argparse
import itertools
import json
import math
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from benchmarks.__main__ import describe_run, positive
from benchmarks.job import POLL_S, PORT, ROOT, JobFailed
from benchmarks.network import INTERFACE, Network, NetworkError
from benchmarks.slow_link_plan import ALONE, CONTENDERS, DDP, HOOKS, OURS, WORKERS, Plan

RATE_MBIT = 50
STEPS = {"text": 128, "digits": 330}
BLOCK_STEPS = {"text": 16, "digits": 11}
TIMEOUT_S = 1800
COLOURS = (*(f"C{number}" for number in range(10)), "navy", "magenta")


class Point(NamedTuple):
    step: float
    seconds: float
    verdict: float
    """The held-out loss on the text, and the held-out accuracy on the digits."""


Curves = dict[str, list[Point]]


def measure(plan: Plan) -> Curves:
    network = Network(WORKERS, rate_mbit=RATE_MBIT if plan.problem == "text" else None)
    with tempfile.TemporaryDirectory(prefix="kvstore-benchmark-") as name, network:
        folder = Path(name)
        (folder / "plan.json").write_text(json.dumps(asdict(plan)))
        _run(network, folder)
        by_rank = [json.loads((folder / f"curves{rank}.json").read_text()) for rank in range(WORKERS)]
    # Each worker has judged its share of the held-out data.
    return {
        contender: [Point(*point) for point in np.mean([own[contender] for own in by_rank], axis=0).tolist()]
        for contender in plan.contenders
    }


def _run(network: Network, folder: Path) -> None:
    address = f"{network.hosts[0].address}:{PORT}"
    env = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": INTERFACE}
    env |= {"KV_ADDRESS": address, "KV_TOKEN": secrets.token_hex(16)}
    first = ["--bind", address, f"--workers={WORKERS}", f"--servers={WORKERS}"]
    processes = []
    for rank, host in enumerate(network.hosts):
        server = ["kvserver", "serve", *(["--join", address] if rank else first)]
        for module in (server, ["benchmarks.workers.slow_link", str(folder)]):
            command, own_env = [sys.executable, "-m", *module], env | {"KV_RANK": str(rank)}
            processes.append(host.popen(command, cwd=ROOT, env=own_env, stdout=subprocess.DEVNULL))
    deadline_s = time.monotonic() + TIMEOUT_S
    while (codes := {process.poll() for process in processes}) != {0}:
        if codes - {0, None}:
            raise JobFailed("a worker or a server failed")
        if time.monotonic() > deadline_s:
            raise JobFailed(f"the job still ran after {TIMEOUT_S} s")
        time.sleep(POLL_S)


def reaching(curve: list[Point], loss: float) -> Point:
    """Where a curve first falls to `loss`, between two of its points. Infinitely late if it never does."""
    for before, after in itertools.pairwise(curve):
        if after.verdict <= loss < before.verdict:
            share = (before.verdict - loss) / (before.verdict - after.verdict)
            return Point(*(old + share * (new - old) for old, new in zip(before, after, strict=True)))
    return Point(math.inf, math.inf, loss)


def spread(values: list[float], digits: int) -> str:
    """The median and the range. A dash stands for a run that ended before it got there."""
    median, least, most = (
        f"{value:.{digits}f}" if 0 < value < math.inf else "-"
        for value in (statistics.median(values), min(values), max(values))
    )
    return median if least == most else f"{median} ({least} to {most})"


def text_table(runs: list[Curves]) -> list[str]:
    lines = [
        "| method | ms a step | loss after DDP's steps | seconds to DDP's last loss | times sooner |",
        "|---" * 5 + "|",
    ]
    for name in _in_all(runs):
        step_ms = statistics.median(1000 * run[name][-1].seconds / run[name][-1].step for run in runs)
        cells = ["", "", ""]
        if name != ALONE and DDP in _in_all(runs):
            ours, ddp = (
                [reaching(run[one], run[DDP][-1].verdict).seconds for run in runs] for one in (name, DDP)
            )
            losses = [point.verdict for run in runs for point in run[name] if point.step == run[DDP][-1].step]
            gains = [theirs / own for own, theirs in zip(ours, ddp, strict=True)]
            cells = [spread(losses or [math.inf], 2), spread(ours, 1), spread(gains, 1)]
        lines.append(f"| {name} | {step_ms:.0f} | {' | '.join(cells)} |")
    return lines


def digits_table(runs: list[Curves]) -> list[str]:
    rows = {name: [100 * run[name][-1].verdict for run in runs] for name in _in_all(runs)}
    lines = [f"| {name} | {spread(accuracies, 1)} |" for name, accuracies in rows.items()]
    return ["| method | held-out accuracy, % |", "|---|---|", *lines]


def draw(runs: list[Curves], path: Path) -> None:
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.subplots()
    for name in _in_all(runs):
        if name == ALONE:
            continue
        _, seconds, losses = np.array([run[name][1:] for run in runs]).T
        ours = name in OURS
        colour = COLOURS[OURS.index(name)] if ours else "black"
        style = "-" if ours else ("-", "--", ":")[(DDP, *HOOKS).index(name)]
        times = seconds.mean(axis=1)
        axes.plot(times, losses.mean(axis=1), style, color=colour, linewidth=1.3 if ours else 2, label=name)
        axes.fill_between(
            times, losses.min(axis=1), losses.max(axis=1), color=colour, alpha=0.08, linewidth=0
        )
    if DDP in _in_all(runs):
        axes.axhline(statistics.mean(run[DDP][-1].verdict for run in runs), color="gray", linewidth=0.8)
    title = f"Language model, {WORKERS} workers at {RATE_MBIT} Mbit: mean and range of {len(runs)} seeds"
    axes.set(title=title, xlabel="seconds", ylabel="held-out loss (gray line: DDP's last)", xscale="log")
    axes.set_xticks([0.5, 1, 2, 5, 10, 20], ["0.5", "1", "2", "5", "10", "20"])
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center")
    figure.savefig(path, dpi=130)


def report(folder: Path) -> None:
    for problem, table in (("text", text_table), ("digits", digits_table)):
        saved = [json.loads(path.read_text()) for path in sorted(folder.glob(f"{problem}-*.json"))]
        runs = [
            {name: [Point(*point) for point in curve] for name, curve in one["curves"].items()}
            for one in saved
        ]
        if runs:
            print(
                f"{problem}: median (range) of {len(runs)} seeds; {saved[-1]['run']}\n",
                *table(runs),
                sep="\n",
            )
            print()
        if runs and problem == "text":
            draw(runs, folder / "slow-link.png")


def _in_all(runs: list[Curves]) -> list[str]:
    return [name for name in CONTENDERS if all(name in run for run in runs)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.slow_link", description=__doc__)
    add = parser.add_argument
    add("--problems", nargs="*", choices=STEPS, default=list(STEPS), help="none: only report what is saved")
    add("--seeds", nargs="+", type=int, default=[0, 1, 2], help="default: 0 1 2")
    add("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS, metavar="NAME", help="%(choices)s")
    add("--steps", type=positive, help=f"of DDP (default: {STEPS})")
    add("--block-steps", type=positive, help=f"that a worker takes alone (default: {BLOCK_STEPS})")
    add("--out", type=Path, default=ROOT / "benchmarks/results/slow-link", help="default: %(default)s")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for problem, seed in itertools.product(arguments.problems, arguments.seeds):
        steps, block_steps = arguments.steps or STEPS[problem], arguments.block_steps or BLOCK_STEPS[problem]
        contenders = [name for name in arguments.contenders if problem == "text" or name != ALONE]
        plan = Plan(problem, seed, steps, block_steps, contenders)
        print(f"{problem}, seed {seed}", file=sys.stderr)
        try:
            result = {"run": describe_run(), "plan": asdict(plan), "curves": measure(plan)}
        except (JobFailed, NetworkError) as error:
            sys.exit(f"error: {error}")
        (arguments.out / f"{problem}-{seed}.json").write_text(json.dumps(result) + "\n")
    report(arguments.out)


if __name__ == "__main__":
    main()
