"""What it costs a job with replicas to lose whole hosts, and take in others.

Four hosts each run a worker and a server. They train the network of examples/digits.py and a hashed table,
with Adam on the servers and 100 ms of emulated compute a step (a sleep). Every 15 s one host's processes get
SIGKILL, and others are started 3 s later. Once it is the coordinator's host, whose server is started again at
once. Once a host's link is cut instead. It fails if a worker skips or repeats a step, or if the models differ
at the end.

Needs Linux, and root or `unshare -Urn python -m benchmarks.churn`.
"""

import argparse
import itertools
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.__main__ import describe_run, positive
from benchmarks.job import POLL_S, PORT, ROOT
from benchmarks.network import INTERFACE, Network
from benchmarks.slow_worker import WAIT_S, WORKERS
from benchmarks.workers.churn import HEARTBEAT_TIMEOUT_S

KILL_EVERY_S, REPLACE_AFTER_S = 15.0, 3.0
KILL, COORDINATOR, SILENCE = "a host is killed", "the coordinator's host is killed", "a host goes silent"


class Fault(NamedTuple):
    kind: str
    began_s: float
    replaced_s: float


class Hosts:
    def __init__(self, network: Network, folder: Path, life_s: float) -> None:
        self._hosts, self._folder, self._life_s = network.hosts, folder, life_s
        self._address = f"{network.hosts[0].address}:{PORT}"
        self._env = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        self._env |= {"KV_ADDRESS": self._address, "KV_TOKEN": secrets.token_hex(16)}
        self._numbers = itertools.count()
        self.servers = list(map(self._start_server, range(WORKERS)))
        self.workers = list(map(self._start_worker, range(WORKERS)))

    def strike(self, kind: str, index: int) -> Fault:
        host, processes = self._hosts[index], (self.servers[index], self.workers[index])
        if kind == SILENCE:
            host.shell(f"ip link set {INTERFACE} down")
        began_s = time.monotonic()
        for process in processes:
            process.kill()
        if kind == COORDINATOR:
            self.servers[index].wait()
            self.servers[index] = self._start_server(index)
        time.sleep(REPLACE_AFTER_S + (kind == SILENCE) * (HEARTBEAT_TIMEOUT_S - 1))
        if kind == SILENCE:
            host.shell(f"ip link set {INTERFACE} up")
        if kind != COORDINATOR:
            self.servers[index] = self._start_server(index)
        self.workers[index] = self._start_worker(index)
        return Fault(kind, began_s, time.monotonic())

    def _start_server(self, index: int) -> "subprocess.Popen[bytes]":
        job = [f"--workers=2:{WORKERS}", f"--servers={WORKERS}", "--replicas=2"]
        role = ["--join", self._address] if index else ["--bind", self._address, *job]
        return self._start(index, "kvserver", "serve", "--shards=1", *role)

    def _start_worker(self, index: int) -> "subprocess.Popen[bytes]":
        log = self._folder / f"{next(self._numbers)}.log"
        return self._start(index, "benchmarks.workers.churn", str(self._life_s), str(log))

    def _start(self, index: int, *command: str) -> "subprocess.Popen[bytes]":
        return self._hosts[index].popen(
            [sys.executable, "-m", *command], cwd=ROOT, env=self._env, stdout=subprocess.DEVNULL
        )


def run(seconds: int, folder: Path) -> list[Fault]:
    count, faults = int(seconds // KILL_EVERY_S), []
    kinds = {count // 3: COORDINATOR, 2 * count // 3: SILENCE}
    with Network(WORKERS) as network:
        hosts = Hosts(network, folder, seconds + KILL_EVERY_S)  # The job outlasts the last replacement.
        deadline_s = time.monotonic() + WAIT_S
        while not any(path.stat().st_size for path in folder.glob("*.log")) and time.monotonic() < deadline_s:
            time.sleep(POLL_S)
        first_s = time.monotonic() + KILL_EVERY_S / 3
        for number in range(count):
            time.sleep(max(first_s + number * KILL_EVERY_S - time.monotonic(), 0))
            if any(process.poll() is not None for process in hosts.servers + hosts.workers):
                raise RuntimeError("a process has ended by itself; its error is above")
            kind = kinds.get(number, KILL)
            faults.append(hosts.strike(kind, 0 if kind == COORDINATOR else 1 + number % (WORKERS - 1)))
        for worker in hosts.workers:
            worker.wait(seconds + WAIT_S)
    return faults


def report(folder: Path, faults: list[Fault]) -> str:
    steps = []
    for path in folder.glob("*.log"):
        rows = [tuple(map(float, line.split())) for line in path.read_text().splitlines()]
        for last, this in itertools.pairwise(rows):
            if last[0] + 1 != this[0]:
                raise RuntimeError(f"worker {path.stem} skipped or repeated step {last[0]:.0f}")
            steps.append((last[1], this[1]))
    ends = [path.read_text() for path in folder.glob("*.end")]
    if len(ends) != WORKERS or len(set(ends)) != 1:
        raise RuntimeError(f"expected {WORKERS} workers to end with the same model, got {ends}")
    usual_s = statistics.median(end_s - start_s for start_s, end_s in steps)

    def stall_s(from_s: float, to_s: float) -> float:
        return max(end_s - start_s for start_s, end_s in steps if end_s > from_s and start_s < to_s) - usual_s

    stalls = {
        kind: [stall_s(*one[1:]) for one in faults if one.kind == kind]
        for kind in (KILL, COORDINATOR, SILENCE)
    }
    stalls["a host is replaced"] = [stall_s(one.replaced_s, one.began_s + KILL_EVERY_S - 1) for one in faults]
    return "\n".join(
        [
            f"No step skipped; equal models; held-out accuracy {float(ends[0].split()[1]):.1%}.",
            f"A step takes {usual_s:.2f} s, and heartbeat_timeout is {HEARTBEAT_TIMEOUT_S:g} s.",
            "",
            "| the longest step's extra seconds, when | times | median | longest |",
            "|---|---|---|---|",
            *(
                f"| {kind} | {len(own)} | {statistics.median(own):.2f} | {max(own):.2f} |"
                for kind, own in stalls.items()
            ),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.churn", description=__doc__)
    parser.add_argument("--seconds", type=positive, default=300, help="of kills (default: %(default)s)")
    seconds = max(parser.parse_args().seconds, int(3 * KILL_EVERY_S))
    with tempfile.TemporaryDirectory(prefix="kvstore-churn-") as folder:
        print(describe_run(), report(Path(folder), run(seconds, Path(folder))), sep="\n\n")


if __name__ == "__main__":
    main()
