"""Measure kvstore beside Gloo, DDP and MXNet, on hosts that are network namespaces with shaped links.

Contenders take turns in one run, each turn a fresh job, and every job checks the values it moved. A figure is
the median of the steps after a warm-up. Gloo and DDP count at the best of the case's bucket sizes. "Emulated
compute" is a sleep for each layer, in proportion to its work. The limit is the larger of the compute and the
time that the model's bytes need on the busiest link.

Each run merges into the results folder: CASE.json, plots, and results.md with every target and its verdict.
The exit status is 1 if a job failed or moved wrong values; a missed target is only reported.

Needs Linux, and root or `unshare -Urn python -m benchmarks`. MXNet takes part if MXNET_PYTHON, or else
benchmarks/.venv-mxnet/bin/python, exists: a Python 3.10 with `pip install mxnet==1.9.1 numpy==1.23.5`.

examples:
  python -m benchmarks --quick
  python -m benchmarks C --contenders kvstore
  python -m benchmarks link-rate --points "1 Gbit" --steps 9
  python -m benchmarks A --rate 50 --delay 50 --model 10x250000
"""

import argparse
import os
import platform
import re
import signal
import subprocess
import sys
import time
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from benchmarks import plots, report, results
from benchmarks.cases import ABLATIONS, CASES, Case
from benchmarks.job import MXNET_PYTHON, ROOT, JobFailed
from benchmarks.network import NetworkError
from benchmarks.runner import measure
from benchmarks.scenario import CONTENDERS, Scenario
from benchmarks.shapes import MODELS

EFFORT = ("steps", "warmup", "buckets_mb")
EXPERIMENTS = ("rate_mbit", "delay_ms", "congestion", "model")
LEFT_OUT_WHEN_QUICK = (*ABLATIONS, "kvstore-server-adam", "mxnet", "mxnet-p3", "gloo-per-tensor")


def named_case(name: str) -> Case:
    for case in CASES:
        if name == case.name or (name and name.upper() == case.letter):
            return case
    raise argparse.ArgumentTypeError(f"no case {name!r}; there are {', '.join(case.name for case in CASES)}")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)


def build_parser() -> argparse.ArgumentParser:
    listing = [f"  {case.letter:1} {case.name:<20}{case.summary}" for case in CASES]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["cases (unless stated: ResNet-50 shapes, 4 workers, 500 Mbit, BBR):", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("cases", nargs="*", type=named_case, metavar="CASE", help="names or letters (default: all)")
    add(
        "--quick",
        action="store_true",
        help="the main cases and contenders, with fewer turns, steps and buckets",
    )
    add("--contenders", nargs="+", choices=CONTENDERS, metavar="NAME", help="only these of %(choices)s")
    add("--points", nargs="+", metavar="LABEL", help="only these points of a case")
    add("--turns", type=positive, help="jobs for each contender")
    add("--steps", type=positive, help="timed steps in each job")
    add("--warmup", type=positive, help="steps before those")
    add(
        "--buckets", dest="buckets_mb", nargs="+", type=positive, metavar="MB", help="for Gloo and DDP to try"
    )
    add("--out", type=Path, default=ROOT / "benchmarks/results", help="default: benchmarks/results")
    add("--report", action="store_true", help="run nothing: only make the tables and plots of the folder")
    add = parser.add_argument_group("experiments, which change the case and so are not saved").add_argument
    add("--rate", dest="rate_mbit", type=positive, metavar="MBIT")
    add("--delay", dest="delay_ms", type=positive, metavar="MS", help="one way, between any two hosts")
    add("--congestion", choices=("bbr", "reno", "cubic"))
    add("--model", help="resnet50, vgg19 or gpt2; outside training, also COUNTxVALUES")
    return parser


def shortened(scenario: Scenario) -> Scenario:
    """Only steps on shaped links are long enough to be worth leaving out."""
    steps = min(scenario.steps, 3) if scenario.rate_mbit else scenario.steps
    return replace(scenario, steps=steps, buckets_mb=scenario.buckets_mb[:1])


def narrowed(case: Case, args: argparse.Namespace) -> Case:
    """The case as the command line asks for it."""
    changes = {name: getattr(args, name) for name in EFFORT + EXPERIMENTS if getattr(args, name)}
    points = {label: s for label, s in case.points.items() if not args.points or label in args.points}
    contenders = [name for name in case.contenders if not args.contenders or name in args.contenders]
    if not MXNET_PYTHON.exists():
        contenders = [name for name in contenders if CONTENDERS[name].library != "mxnet"]
    if args.quick:
        points = {label: shortened(s) for label, s in points.items()}
        contenders = [name for name in contenders if name not in LEFT_OUT_WHEN_QUICK]
    return replace(
        case,
        points={label: replace(scenario, **changes) for label, scenario in points.items()},
        contenders=tuple(contenders),
        turns=args.turns or (1 if args.quick else case.turns),
    )


def can_run(scenario: Scenario, model: str) -> bool:
    if scenario.real_compute:
        return False
    return model in MODELS or (
        scenario.workload != "training" and bool(re.fullmatch(r"[1-9]\d*x[1-9]\d*", model))
    )


def describe_run() -> str:
    now = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime())
    git = "git describe --always --dirty"  # Through a shell, so that a missing git is no error.
    commit = subprocess.run(git, shell=True, cwd=ROOT, capture_output=True, text=True).stdout.strip()
    return (
        f"{now}, commit {commit or 'unknown'}, {os.cpu_count()} cores,"
        f" {platform.machine()}, Python {platform.python_version()}, torch {version('torch')}"
    )


def run_cases(cases: list[Case], folder: Path | None) -> bool:
    """Measure, save and print. One failure does not stop the rest; the result says whether there was none."""
    run, succeeded = describe_run(), True
    measured: dict[str, list[results.Record]] = {case.name: [] for case in cases}
    for case in cases:
        started = time.monotonic()
        for label, scenario in case.points.items():
            print(case.name, label, file=sys.stderr)
            try:
                measured[case.name] += measure(label, scenario, case.contenders, case.turns, run)
            except JobFailed as error:
                print(f"FAILED: {error}", file=sys.stderr)
                succeeded = False
        print(f"  took {time.monotonic() - started:.0f} s", file=sys.stderr)
        if folder:
            results.merge(folder, case.name, measured[case.name])
            measured[case.name] = results.load(folder, case.name)
    print(report.markdown(measured))
    return succeeded


def write_report(folder: Path) -> str:
    saved = {case.name: results.load(folder, case.name) for case in CASES}
    text = report.markdown(saved)
    (folder / "results.md").write_text(text + "\n")
    plots.draw(saved, folder)
    return text


def main() -> int:
    parser = build_parser()
    args = parser.parse_args()
    if args.report:
        if not args.out.is_dir():
            parser.error(f"no results in {args.out}")
        print(write_report(args.out))
        return 0
    asked = args.cases or [case for case in CASES if (case.quick or not args.quick) and not case.needs_gpu]
    labels = [label for case in asked for label in case.points if label]
    if unknown := set(args.points or ()) - set(labels):
        parser.error(f"no point {unknown.pop()!r}; these cases have {labels}")
    cases = [case for case in (narrowed(case, args) for case in asked) if case.points and case.contenders]
    if not cases:
        parser.error("none of those contenders is installed and takes part in these cases")
    for case in cases:
        if args.model and not all(can_run(scenario, args.model) for scenario in case.points.values()):
            parser.error(f"{case.name} cannot run with --model {args.model}")
    if not MXNET_PYTHON.exists():
        print(f"MXNet is left out: there is no {MXNET_PYTHON}", file=sys.stderr)
    folder = None if any(getattr(args, name) for name in EXPERIMENTS) else args.out
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that temporary files are removed.
    try:
        succeeded = run_cases(cases, folder)
    except NetworkError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("interrupted; add --report to see the cases that were saved")
    if folder:
        write_report(folder)
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
