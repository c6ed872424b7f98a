"""Train, save and load a table larger than a worker's memory, beside a small one.

Two workers and two servers, each on a host of its own, with unshaped links. A step is a lookup of distinct
random rows of 64 floats, backward, and Adagrad on the servers, until they have applied it. Each job checks
2,000 rows against torch's Adagrad. The exit status is 1 if that fails, or if a worker's peak reaches 1 GB.

Needs what `python -m benchmarks` needs, and twice the table's size in memory and in the temporary folder.
"""

import argparse
import itertools
import statistics
import sys

from benchmarks.__main__ import describe_run, positive
from benchmarks.job import JobFailed, Outcome, run_job
from benchmarks.network import NetworkError
from benchmarks.scenario import CONTENDERS, Scenario

SMALL_MB = 40
WORKER_BYTES_MAX = 1e9
WARMUP, STEPS = 2, 9


def measure(megabytes: int) -> Outcome:
    model = f"1x{megabytes * 1_000_000 // 4}"
    scenario = Scenario("table", model, hosts=2, dedicated=2, rate_mbit=None, warmup=WARMUP, steps=STEPS)
    return run_job(scenario, CONTENDERS["kvstore"], None)


def worker_peak_bytes(outcome: Outcome) -> float:
    return max(samples[-1]["peak_bytes"] for samples in outcome.samples)


def figures(outcome: Outcome) -> dict[str, str]:
    """Times and bytes are rank 0's."""
    *steps, last = outcome.samples[0]
    found = {}
    for lookups in sorted({sample["lookups"] for sample in steps}):
        timed = [
            (1e3 * sample["step_s"], sample["sent_bytes"] - before["sent_bytes"])
            for before, sample in itertools.pairwise(steps)
            if sample["lookups"] == lookups and sample["step"] >= WARMUP
        ]
        times_ms, sent_bytes = zip(*timed, strict=True)
        found[f"a step of {lookups:,} rows a worker"] = (
            f"{statistics.median(times_ms):.1f} ms ({min(times_ms):.1f} to {max(times_ms):.1f}), "
            f"{statistics.median(sent_bytes) / 1e6:.2f} MB sent"
        )
    return found | {
        "the first step": f"{steps[0]['step_s']:.1f} s",
        "init, save, load": ", ".join(f"{last[name]:.1f} s" for name in ("init_s", "save_s", "load_s")),
        "peak memory of a worker": f"{worker_peak_bytes(outcome) / 1e6:,.0f} MB",
        "peak memory of a server": f"{outcome.server_peak_bytes / 1e6:,.0f} MB",
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.large_table",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--megabytes", type=positive, default=4000, help="default: %(default)s")
    large_mb = parser.parse_args().megabytes
    if large_mb < SMALL_MB:
        parser.error(f"--megabytes must be at least {SMALL_MB}, the size of the small table")
    try:
        small, large = measure(SMALL_MB), measure(large_mb)
    except (JobFailed, NetworkError) as error:
        sys.exit(f"error: {error}")
    print(describe_run(), f"\n\n| table | {SMALL_MB} MB | {large_mb:,} MB |\n|---|---|---|")
    for name, figure in figures(small).items():
        print(f"| {name} | {figure} | {figures(large)[name]} |")
    if worker_peak_bytes(large) >= WORKER_BYTES_MAX:
        sys.exit("error: a worker's peak memory reached 1 GB")


if __name__ == "__main__":
    main()
