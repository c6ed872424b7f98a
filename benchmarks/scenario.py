"""What is measured, and who takes part. Plain data, shared by the driver and the workers."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Scenario:
    # A module of `benchmarks.workers`.
    workload: Literal[
        "exchange", "training", "script", "urgent", "run_ahead", "table", "optimizer", "publish"
    ]
    # Shapes: "resnet50", "vgg19", "gpt2", "llama", or "COUNTxVALUES". With real compute: one of REAL_MODELS.
    model: str = "resnet50"
    real_compute: bool = False
    compute_s: float | None = None  # Emulated, for one step. None: equal to the time on the wire.
    clip: Literal["never", "always"] | None = None  # How often clipping fires.
    autocast: bool = False  # Emulated gradients are bfloat16 values in float32, as under autocast.
    accumulated: int = 1  # Each is the sum of so many, as with gradient accumulation.
    sharded: bool = False  # With emulated compute: FSDP2 shards the model over each host's workers.
    light: bool = False  # Workers use NumPy arrays, and never import torch.
    dtype: str = "float32"  # In an exchange.
    busy_thread: bool = False  # In an exchange, each worker has a Python thread that never rests.
    counts_cpu: bool = False  # In an exchange, that of the servers too.
    device: str = "cpu"  # With real compute. On "cuda", the workers take the machine's GPUs in turn.

    hosts: int = 4  # Those that run workers.
    workers_per_host: int = 1
    colocated: bool = False  # Each of those hosts also runs a server.
    elastic: bool = False  # The job would go on without all but one of its workers.
    dedicated: int = 0  # Further hosts, with one server each.
    shards: int = 1  # Of each server. Left to choose, each would count this machine's cores as its own.

    rate_mbit: float | None = 500
    later_rates_mbit: tuple[float, ...] = ()  # The steps are split evenly among `rate_mbit` and these.
    delay_ms: float = 0
    congestion: str = "bbr"

    warmup: int = 1
    steps: int = 3
    buckets_mb: tuple[float, ...] = (5,)  # Gloo and DDP run with each, and their best counts.

    @property
    def workers(self) -> int:
        return self.hosts * self.workers_per_host

    def rate_of_step(self, step: int) -> float | None:
        """The link rate during a step, counted from 0 at the end of the warm-up."""
        rates = (self.rate_mbit, *self.later_rates_mbit)
        return rates[min(max(step, 0) * len(rates) // self.steps, len(rates) - 1)]


@dataclass(frozen=True)
class Contender:
    library: Literal["kvstore", "gloo", "mxnet"]
    priority: bool = True
    lazy_step: bool = True
    encrypt: bool = True
    packs: bool = True
    replicas: int = 1
    server_adam: bool = False  # In place of SGD on the workers. Needs emulated compute.
    approximate: bool = False  # In clipping.
    readers: int = 0  # Clients, each on a further host, that pull without pause. One of them freezes.
    unchanged: bool = False  # The script for DDP runs under `kvstore run`.
    bucketed: bool = False
    hook: bool = False  # DDP's `fp16_compress_hook`, which halves the bytes and changes the numbers.
    compression: Literal["none", "1bit", "2bit"] = "none"  # Only in an exchange.


CONTENDERS = {
    "kvstore": Contender("kvstore"),
    "kvstore-run": Contender("kvstore", unchanged=True),
    "kvstore-no-priority": Contender("kvstore", priority=False),
    "kvstore-no-lazy-step": Contender("kvstore", lazy_step=False),
    "kvstore-neither": Contender("kvstore", priority=False, lazy_step=False),
    "kvstore-server-adam": Contender("kvstore", server_adam=True),
    "kvstore-approximate": Contender("kvstore", approximate=True),
    "kvstore-8-readers": Contender("kvstore", readers=8),
    "kvstore-2-replicas": Contender("kvstore", replicas=2),
    "kvstore-unencrypted": Contender("kvstore", encrypt=False),
    "kvstore-unpacked": Contender("kvstore", packs=False),
    "kvstore-1bit": Contender("kvstore", compression="1bit"),
    "kvstore-2bit": Contender("kvstore", compression="2bit"),
    "ddp": Contender("gloo", bucketed=True),
    "ddp-16-bit": Contender("gloo", bucketed=True, hook=True),
    "hsdp": Contender("gloo"),
    "gloo": Contender("gloo", bucketed=True),
    "gloo-per-tensor": Contender("gloo"),
    "mxnet": Contender("mxnet", priority=False),
    "mxnet-p3": Contender("mxnet"),
}
