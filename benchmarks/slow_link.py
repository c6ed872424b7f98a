"""How soon each method reaches DDP's final loss on a slow link, and how many bytes it moves.

Two hosts each run a worker, and for kvstore a server too. They really train a transformer of 4.1 MB, from the
same weights and on the same batches under every contender, with a rate that decays over the run.

1. Each contender gets the same search, on a seed of its own: two rates, and two values of its own setting.
2. For each seed, it then runs as many steps as DDP, and if need be longer runs until one reaches DDP's loss.

Those runs are timed at 50 Mbit with 20 ms of delay. DDP and its PowerSGD hook compute the same on any link,
so they train on a fast one, and are timed over 40 steps on the slow one. Each run is saved by itself, and is
not repeated. torchft takes part if it is installed.

Needs Linux, and root or `unshare -Urn python -m benchmarks.slow_link`.
"""

import argparse
import hashlib
import importlib.util
import itertools
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.__main__ import describe_run, positive
from benchmarks.job import POLL_S, PORT, ROOT, JobFailed
from benchmarks.network import INTERFACE, Network, NetworkError
from benchmarks.slow_link_plan import DDP, IN_LOCKSTEP, RATES, SETTINGS, TORCHFT, WORKERS, Outcome, Point, Run
from benchmarks.slow_link_report import Result, draw, final_loss, table

RATE_MBIT, DELAY_MS = 50, 20
# The lengths of the runs that are tried, as multiples of DDP's.
LENGTHS = (1, 1.5, 2)
EVALUATIONS = 20
TIMED_STEPS = 40
SEARCH_SEED = 100
TIMEOUT_S = 3600


class Runner:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def outcomes(self, runs: list[Run], *, slow: bool) -> list[Outcome]:
        paths = [
            self._folder / f"{hashlib.sha256(repr((run, slow)).encode()).hexdigest()[:16]}.json"
            for run in runs
        ]
        if new := {path: run for path, run in zip(paths, runs, strict=True) if not path.exists()}:
            for (path, run), outcome in zip(new.items(), _measure(list(new.values()), slow), strict=True):
                path.write_text(json.dumps({"run": run._asdict(), "slow": slow, "outcome": outcome}))
                print(
                    *run[:-1],
                    f"{outcome.curve[-1].loss:.3f} after {outcome.curve[-1].seconds:.0f} s",
                    file=sys.stderr,
                )
        saved = [Outcome(*json.loads(path.read_text())["outcome"]) for path in paths]
        return [outcome._replace(curve=list(itertools.starmap(Point, outcome.curve))) for outcome in saved]

    def search(self, contender: str, steps: int) -> Run:
        """The rate first, and then the setting at the better rate."""
        first, *others = SETTINGS[contender]
        rate = self._best([Run(contender, first, rate, SEARCH_SEED, steps, 1) for rate in RATES])
        return self._best([rate, *(rate._replace(setting=setting) for setting in others)])

    def timed(self, run: Run) -> Outcome:
        if run.contender not in IN_LOCKSTEP:
            return self.outcomes([run], slow=True)[0]
        (timing,) = self.outcomes([run._replace(steps=TIMED_STEPS, evaluations=4, seed=0)], slow=True)
        warm, last = timing.curve[0], timing.curve[-1]
        step_s = (last.seconds - warm.seconds) / (last.step - warm.step)
        (outcome,) = self.outcomes([run], slow=False)
        return outcome._replace(
            curve=[point._replace(seconds=point.step * step_s) for point in outcome.curve]
        )

    def race(self, best: Run, seed: int, steps: int, target: float | None) -> Result:
        outcomes: list[Outcome] = []
        for length in LENGTHS:
            outcomes.append(
                self.timed(best._replace(seed=seed, steps=round(length * steps), evaluations=EVALUATIONS))
            )
            if target is None or final_loss(outcomes[-1].curve) <= target:
                break
        return Result(outcomes[0], outcomes[-1])

    def _best(self, runs: list[Run]) -> Run:
        losses = [outcome.curve[-1].loss for outcome in self.outcomes(runs, slow=False)]
        return runs[losses.index(min(losses))]


def _measure(runs: list[Run], slow: bool) -> list[Outcome]:
    network = Network(WORKERS, rate_mbit=RATE_MBIT, delay_ms=DELAY_MS) if slow else Network(WORKERS)
    with tempfile.TemporaryDirectory(prefix="kvstore-benchmark-") as name, network:
        folder = Path(name)
        (folder / "runs.json").write_text(json.dumps(runs))
        _run(network, folder)
        by_rank = [json.loads((folder / f"outcomes{rank}.json").read_text()) for rank in range(WORKERS)]
    # Each worker has judged its share of the held-out data.
    means = [
        [np.mean(field, axis=0).tolist() for field in zip(*both, strict=True)]
        for both in zip(*by_rank, strict=True)
    ]
    return [Outcome(list(itertools.starmap(Point, curve)), *rest) for curve, *rest in means]


def _run(network: Network, folder: Path) -> None:
    address = f"{network.hosts[0].address}:{PORT}"
    env = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": INTERFACE}
    env |= {"KV_ADDRESS": address, "KV_TOKEN": secrets.token_hex(16), "RUST_LOG": "error"}
    first = ["--bind", address, f"--workers={WORKERS}", f"--servers={WORKERS}"]
    processes = []
    for rank, host in enumerate(network.hosts):
        server = ["kvserver", "serve", "--quiet", *(["--join", address] if rank else first)]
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


def main() -> None:
    installed = [name for name in SETTINGS if name != TORCHFT or importlib.util.find_spec("torchft")]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.slow_link",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    add = parser.add_argument
    add("--seeds", nargs="+", type=int, default=[0, 1, 2], help="default: 0 1 2")
    add("--contenders", nargs="+", choices=installed, default=installed, metavar="NAME", help="%(choices)s")
    add("--steps", type=positive, default=400, help="of DDP (default: %(default)s)")
    add("--out", type=Path, default=ROOT / "benchmarks/results/slow-link", help="default: %(default)s")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    runner, steps = Runner(arguments.out), arguments.steps
    try:
        best = {name: runner.search(name, steps) for name in dict.fromkeys([DDP, *arguments.contenders])}
        results: dict[str, list[Result]] = {name: [] for name in best}
        for seed, (name, run) in itertools.product(arguments.seeds, best.items()):
            target = None if name == DDP else final_loss(results[DDP][-1].longest.curve)
            results[name].append(runner.race(run, seed, steps, target))
    except (JobFailed, NetworkError) as error:
        sys.exit(f"error: {error}")
    print(
        describe_run(), *(f"{name}: rate {run.rate}, {run.setting}" for name, run in best.items()), sep="\n"
    )
    print("", *table(results), sep="\n")
    draw(results, arguments.out / "slow-link.png")


if __name__ == "__main__":
    main()
