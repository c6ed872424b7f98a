"""Run one contender in one scenario: build the hosts, start servers and workers, and collect samples."""

import os
import secrets
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks import limits
from benchmarks.cpu import SERVER_PIDS
from benchmarks.memory import read_memory
from benchmarks.network import INTERFACE, Host, Network
from benchmarks.scenario import Contender, Scenario
from benchmarks.workers.task import Sample, Task

ROOT = Path(__file__).parent.parent
MXNET_PYTHON = Path(os.environ.get("MXNET_PYTHON", ROOT / "benchmarks/.venv-mxnet/bin/python")).absolute()
PORT = 9091  # Always free, since every job has hosts of its own.
POLL_S = 0.1
# A real embedding allocates its gradient in each step. With these, glibc reuses it as a GPU's allocator does.
REUSED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34)}


class JobFailed(Exception):
    pass


@dataclass(frozen=True)
class Outcome:
    samples: list[list[Sample]]  # By rank and step, the warm-up included.
    server_peak_bytes: int
    readers_bytes: int = 0  # Received by all readers.


class _Job:
    def __init__(self, task: Task, network: Network) -> None:
        self.task, self.network = task, network
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        scenario = task.scenario
        in_job = scenario.hosts + scenario.dedicated
        self.server_hosts = network.hosts[0 if scenario.colocated else scenario.hosts : in_job]
        self.reader_hosts = network.hosts[in_job:]
        self.first_server = self.server_hosts[0]
        # One thread for each process's arithmetic, as under torchrun.
        self.env = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        self.env["GLOO_SOCKET_IFNAME"] = INTERFACE

    def start(self, name: str, host: Host, command: list[str], **env: str) -> None:
        with (self.task.folder / f"{name}.log").open("w") as log:
            self.processes[name] = host.popen(
                command, cwd=ROOT, env=self.env | env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def start_workers(self, python: str = sys.executable) -> None:
        memory = REUSED_MEMORY if self.task.scenario.model == "gpt2" else {}
        run = ["-m", "kvstore", "run"] * self.task.contender.unchanged
        for rank in range(self.task.scenario.workers):
            host = self.network.hosts[rank // self.task.scenario.workers_per_host]
            command = [python, *run, "-m", "benchmarks.workers", str(self.task.folder), str(rank)]
            self.start(f"worker{rank}", host, command, KV_RANK=str(rank), **memory)

    def start_kvstore(self) -> None:
        address = f"{self.first_server.address}:{PORT}"
        self.env |= {"KV_ADDRESS": address, "KV_TOKEN": secrets.token_hex(16)}
        self.env["GLOO_SOCKET_IFNAME"] = INTERFACE  # A script for DDP makes its process group all the same.
        self.env["KV_ENCRYPT"] = str(int(self.task.contender.encrypt))
        self.env["KV_PACK"] = str(int(self.task.contender.packs))
        workers = f"{'1:' * self.task.scenario.elastic}{self.task.scenario.workers}"
        counts = [f"--workers={workers}", f"--servers={len(self.server_hosts)}"]
        counts.append(f"--replicas={self.task.contender.replicas}")
        for index, host in enumerate(self.server_hosts):
            role = ["--join", address] if index else ["--bind", address, *counts]
            role.append(f"--shards={self.task.scenario.shards}")
            self.start(f"server{index}", host, [sys.executable, "-m", "kvserver", "serve", *role])
        self.env[SERVER_PIDS] = " ".join(str(process.pid) for process in self.processes.values())
        for index, host in enumerate(self.reader_hosts):
            self.start(
                f"reader{index}",
                host,
                [sys.executable, "-m", "benchmarks.reader", *["--freeze"] * (not index)],
            )
        self.start_workers()

    def start_mxnet(self) -> None:
        self.env |= {
            "DMLC_PS_ROOT_URI": self.first_server.address,
            "DMLC_PS_ROOT_PORT": str(PORT),
            "DMLC_NUM_WORKER": str(self.task.scenario.workers),
            "DMLC_NUM_SERVER": str(len(self.server_hosts)),
            "DMLC_INTERFACE": INTERFACE,
            "DMLC_ROLE": "worker",
        }
        if self.task.contender.priority:
            self.env["DMLC_PS_VAN_TYPE"] = "p3"
        serve = [str(MXNET_PYTHON), "-c", "import mxnet"]  # The import plays the role.
        self.start("scheduler", self.first_server, serve, DMLC_ROLE="scheduler")
        for index, host in enumerate(self.server_hosts):
            self.start(f"server{index}", host, serve, DMLC_ROLE="server")
        self.start_workers(str(MXNET_PYTHON))

    def watch(self, timeout_s: float) -> Outcome:
        """Wait for the workers to end, and meanwhile follow the schedule of rates."""
        scenario = self.task.scenario
        deadline = time.monotonic() + timeout_s
        rate_mbit, server_peak_bytes = scenario.rate_mbit, 0
        while True:
            running = [name for name, process in self.processes.items() if process.poll() is None]
            if failed := [name for name, process in self.processes.items() if process.returncode]:
                raise JobFailed(self.describe(failed, "failed"))
            if not any(name.startswith("worker") for name in running):
                samples = [self.task.samples(rank) for rank in range(scenario.workers)]
                readers_bytes = sum(host.counters().received_bytes for host in self.reader_hosts)
                return Outcome(samples, server_peak_bytes, readers_bytes)
            if time.monotonic() > deadline:
                raise JobFailed(self.describe(running, f"still ran after {timeout_s:.0f} s"))
            for name in running:
                if name.startswith("server"):
                    server_peak_bytes = max(
                        server_peak_bytes, read_memory(self.processes[name].pid).peak_bytes
                    )
            if scenario.later_rates_mbit:
                due_mbit = scenario.rate_of_step(len(self.task.samples(0)) - scenario.warmup)
                if due_mbit is not None and due_mbit != rate_mbit:
                    self.network.set_rate(rate_mbit := due_mbit)
            time.sleep(POLL_S)

    def describe(self, names: list[str], what: str) -> str:
        logs = [f"--- {name}\n{(self.task.folder / f'{name}.log').read_text()[-2000:]}" for name in names[:3]]
        return "\n".join([f"{', '.join(names)} {what}", *logs])


def run_job(scenario: Scenario, contender: Contender, bucket_mb: float | None) -> Outcome:
    network = Network(
        scenario.hosts + scenario.dedicated + contender.readers,
        rate_mbit=scenario.rate_mbit,
        delay_ms=scenario.delay_ms,
        congestion=scenario.congestion,
    )
    with tempfile.TemporaryDirectory(prefix="kvstore-benchmark-") as folder, network:
        task = Task(
            Path(folder),
            scenario,
            contender,
            limits.tensor_sizes(scenario),
            limits.compute_s(scenario),
            limits.wire_s(scenario, scenario.rate_mbit),
            bucket_mb,
        )
        task.save()
        job = _Job(task, network)
        {"kvstore": job.start_kvstore, "gloo": job.start_workers, "mxnet": job.start_mxnet}[
            contender.library
        ]()
        start_s = 600 if scenario.workload == "script" else 120  # That one compiles its model.
        return job.watch(timeout_s=start_s + 6 * sum(limits.limit_s(scenario, step) for step in task.steps))
