"""Every case: its scenarios, its contenders and its targets.

Unless a case says otherwise: ResNet-50 shapes (102 MB), 4 workers on 4 hosts, 500 Mbit links and BBR.
Dedicated servers are extra hosts that Gloo and DDP do not use. Colocated ones share the workers' hosts.
"""

from dataclasses import dataclass, replace

from benchmarks import targets as t
from benchmarks.scenario import Scenario


@dataclass(frozen=True)
class Case:
    name: str
    summary: str
    points: dict[str, Scenario]  # By label, which is empty if there is only one.
    contenders: tuple[str, ...]
    targets: tuple[t.Target, ...] = ()
    turns: int = 1  # A shaped link repeats to a few percent. Cases that the CPU limits need more turns.
    letter: str = ""  # A short name for the command line.
    quick: bool = False
    needs_gpu: bool = False  # It runs only when it is named.


# Gloo reaches a ring's limit with buckets of 5 and 25 MB alike. DDP differs by 3% from 1 to 25.
EXCHANGE = Scenario("exchange", dedicated=4, steps=5, buckets_mb=(25,))
TRAINING = Scenario("training", dedicated=4, buckets_mb=(1,))
HEADLINE = replace(TRAINING, warmup=2, steps=5, buckets_mb=(1, 5, 25))
# Where a step takes ten seconds or more, steps differ by far less than contenders do.
LONG = replace(TRAINING, steps=2)
# The first steps take longer, until the memory has stopped growing.
GPT2 = replace(LONG, model="gpt2", clip="never", warmup=4, buckets_mb=(5,))
# The link is idle during the output layer, so no step is under this many times its limit.
GPT2_IDLE = 1.27
# The compute is the packed gradients' time on the wire.
AUTOCAST = replace(HEADLINE, autocast=True, rate_mbit=200, compute_s=2.15, buckets_mb=(1, 5))
PLACES = ("colocated", "dedicated")
ONE_HOST = Scenario(
    "exchange",
    hosts=1,
    workers_per_host=2,
    colocated=True,
    rate_mbit=None,
    warmup=3,
    steps=9,
    buckets_mb=(25,),
)
REAL = replace(ONE_HOST, workload="training", real_compute=True)
RUN_AHEAD = Scenario("run_ahead", "5x1000000", hosts=8, dedicated=1, rate_mbit=None, warmup=0, steps=1)
TWO_HOSTS = Scenario("exchange", hosts=2, dedicated=2, rate_mbit=None, warmup=2, steps=7, buckets_mb=(25,))
LARGE = replace(TWO_HOSTS, model="1x64000000", counts_cpu=True)
BUSY = replace(ONE_HOST, model="1x8000000", busy_thread=True, steps=15)
OPTIMIZER = replace(REAL, workload="optimizer", model="deep-mlp", steps=15)
GPU = replace(REAL, model="large-transformer", device="cuda", buckets_mb=(25,))
SCRIPT = Scenario(
    "script", "transformer", True, accumulated=2, hosts=2, dedicated=2, rate_mbit=200, warmup=4, steps=15
)
SHARDED = Scenario(
    "training", "llama", sharded=True, hosts=2, workers_per_host=2, colocated=True, rate_mbit=200
)
# Under autocast, the compute is the packed gradients' time on the wire.
SHARDED_POINTS = {"float32": SHARDED, "autocast": replace(SHARDED, autocast=True, compute_s=1.15)}
URGENT = Scenario("urgent", "1x25000000", hosts=2, dedicated=2)


def colocated(scenario: Scenario, spare: int = 0) -> Scenario:
    return replace(scenario, colocated=True, dedicated=spare)


US = ("kvstore",)
WITH_DDP = ("kvstore", "ddp")
WITH_ALL = ("kvstore", "gloo", "mxnet", "mxnet-p3")
ABLATIONS = ("kvstore-no-priority", "kvstore-no-lazy-step", "kvstore-neither")

LINKS = {
    "100 Mbit": replace(LONG, rate_mbit=100),
    "500 Mbit": TRAINING,
    "1 Gbit": replace(TRAINING, rate_mbit=1000, warmup=2, steps=5),
    "100 Mbit, 20 ms": replace(LONG, rate_mbit=100, delay_ms=20),
    "100 Mbit, colocated": replace(colocated(LONG), rate_mbit=100),
}
SHORT = replace(AUTOCAST, warmup=1, steps=3, buckets_mb=(1,))
PACKING = {
    "float32": replace(SHORT, autocast=False, compute_s=3.65),
    "4 accumulated": replace(SHORT, accumulated=4, compute_s=2.35),
    "3 workers": replace(SHORT, hosts=3, dedicated=3),
    "500 Mbit": replace(SHORT, rate_mbit=500, compute_s=0.9, warmup=2, steps=5),
    "2.5 Gbit": replace(SHORT, hosts=2, dedicated=2, rate_mbit=2500, compute_s=0.345, warmup=3, steps=15),
}
FOUR_A_HOST = replace(
    colocated(TWO_HOSTS), workers_per_host=4, rate_mbit=2500, light=True, counts_cpu=True, warmup=3
)
TWO_BY_FOUR = {"fixed": FOUR_A_HOST, "elastic": replace(FOUR_A_HOST, elastic=True)}
SIZES = {"1 KB": 250, "100 KB": 25_000, "1 MB": 250_000, "10 MB": 2_500_000, "100 MB": 25_000_000}

CASES = (
    Case(
        "exchange-dedicated",
        "exchange only, 4 workers and 4 dedicated servers",
        {"": EXCHANGE},
        WITH_ALL,
        (t.speedup("gloo").at_least(1.4), t.share_of_limit().at_least(0.95)),
        letter="A",
        quick=True,
    ),
    Case(
        "exchange-colocated",
        "exchange only, 4 workers with colocated servers",
        {"": colocated(EXCHANGE)},
        WITH_ALL,
        (t.speedup("gloo").at_least(0.95),),
        letter="B",
        quick=True,
    ),
    Case(
        "training-dedicated",
        "1.7 s of emulated compute, dedicated servers; also ablations, and Adam on the servers",
        {"": replace(HEADLINE, compute_s=1.7)},
        (*WITH_DDP, *ABLATIONS, "kvstore-server-adam"),
        (
            t.speedup("ddp").at_least(1.7),
            *map(t.speedup, ABLATIONS),
            t.cost_of("kvstore-server-adam").at_most(1.1),
        ),
        letter="C",
        quick=True,
    ),
    Case(
        "training-colocated",
        "2.6 s of emulated compute, colocated servers",
        {"": replace(colocated(HEADLINE), compute_s=2.6)},
        WITH_DDP,
        (t.speedup("ddp").at_least(1.28),),
        letter="D",
        quick=True,
    ),
    Case(
        "unchanged-script",
        "a compiled transformer with nanoGPT's habits at 200 Mbit: under `kvstore run`, and with our lines",
        {"": SCRIPT},
        (*WITH_DDP, "kvstore-run"),
        (t.cost_of("kvstore-run").at_most(1.03), t.speedup_of("kvstore-run", "ddp")),
    ),
    Case(
        "autocast",
        "gradients as under bfloat16 autocast at 200 Mbit, emulated compute equal to their packed wire time",
        {"dedicated": AUTOCAST, "colocated": replace(colocated(AUTOCAST), compute_s=2.9)},
        (*WITH_DDP, "ddp-16-bit"),
        (
            t.speedup("ddp", "dedicated").at_least(3),
            t.speedup("ddp", "colocated").at_least(2.3),
            t.speedup("ddp-16-bit", "dedicated").at_least(1.6),
            t.speedup("ddp-16-bit", "colocated"),
        ),
    ),
    Case(
        "packing",
        "the same with dedicated servers: in float32, accumulated, with 3 workers, and on faster links",
        PACKING,
        (*WITH_DDP, "kvstore-unpacked"),
        (
            *(t.speedup("ddp", point) for point in PACKING),
            *(t.speedup("kvstore-unpacked", point).at_least(0.98) for point in PACKING),
        ),
    ),
    Case(
        "one-host",
        "exchange only, 2 workers on one host",
        {"": replace(ONE_HOST, buckets_mb=(25, 100))},
        (*WITH_ALL, "gloo-per-tensor"),
        (t.speedup("gloo").at_least(1.2), t.speedup("gloo-per-tensor")),
        turns=2,
        letter="E",
        quick=True,
    ),
    Case(
        "small-tensors",
        "2,000 tensors of 256 floats, 2 workers on one host",
        {"": replace(ONE_HOST, model="2000x256", warmup=2, steps=5)},
        ("kvstore", "mxnet", "gloo", "gloo-per-tensor"),
        (t.speedup("mxnet").at_least(5), t.speedup("gloo-per-tensor"), t.speedup("gloo")),
        turns=2,
        letter="F",
        quick=True,
    ),
    Case(
        "gpt2-clipped",
        "GPT-2 shapes, a tied embedding, clipping that never fires, emulated compute equal to wire time",
        {"colocated": colocated(GPT2), "dedicated": GPT2},
        WITH_DDP,
        (
            *(t.times_limit(point).at_most(1.08 * GPT2_IDLE) for point in PLACES),
            *(t.speedup("ddp", point) for point in PLACES),
        ),
        letter="G",
    ),
    Case(
        "gpt2-always-clipped",
        "the same, with clipping that fires at every step",
        {"colocated": replace(colocated(GPT2), clip="always"), "dedicated": replace(GPT2, clip="always")},
        ("kvstore-approximate", "ddp"),
        tuple(t.speedup_of("kvstore-approximate", "ddp", point) for point in PLACES),
    ),
    Case(
        "training-1gbit",
        "0.86 s of emulated compute at 1 Gbit, dedicated servers",
        {"": replace(HEADLINE, rate_mbit=1000, compute_s=0.86, steps=9)},
        (*WITH_DDP, "kvstore-unencrypted"),
        (t.speedup("ddp").at_least(1.6),),
        letter="H",
    ),
    Case(
        "training-8-workers",
        "1.7 s of emulated compute, 8 workers and 8 dedicated servers",
        {"": replace(TRAINING, hosts=8, dedicated=8, compute_s=1.7, warmup=2, steps=5)},
        WITH_DDP,
        (t.speedup("ddp").at_least(1.5),),
    ),
    Case(
        "training-2.5gbit",
        "0.345 s of emulated compute at 2.5 Gbit, 2 workers and 2 dedicated servers",
        {"": replace(HEADLINE, hosts=2, dedicated=2, rate_mbit=2500, compute_s=0.345, warmup=3, steps=15)},
        WITH_DDP,
        (t.speedup("ddp").at_least(1.1),),
    ),
    Case(
        "small-model",
        "40 blocks of Linear(96, 96) and LayerNorm, really computed, with clipping, 2 workers on one host",
        {"": replace(REAL, model="normed-mlp", clip="always", warmup=20, steps=200)},
        WITH_DDP,
        (t.slowdown("ddp").at_most(1.25),),
        turns=3,
        quick=True,
    ),
    Case(
        "replicas",
        "exchange only, 4 workers and 4 dedicated servers, with one replica and with two",
        {"": replace(EXCHANGE, warmup=2)},
        ("kvstore", "kvstore-2-replicas"),
        (t.cost_of("kvstore-2-replicas").at_most(1.3),),
        turns=2,
    ),
    Case(
        "publish",
        "1% of 250 MB of bfloat16 changes, and goes to 4 readers at 1 Gbit, through one dedicated server",
        {
            "": Scenario(
                "publish", "1x125000000", dtype="float16", hosts=5, dedicated=1, rate_mbit=1000, steps=5
            )
        },
        ("kvstore", "gloo-per-tensor"),
        (t.speedup("gloo-per-tensor").at_least(10), *(one.at_least(25) for one in t.savings("kvstore"))),
    ),
    Case(
        "readers",
        "training beside 8 clients that pull all its keys without pause, one of them frozen",
        {"100 Mbit": LINKS["100 Mbit"], "500 Mbit": replace(TRAINING, warmup=3, steps=7)},
        ("kvstore", "kvstore-8-readers"),
        tuple(t.cost_of("kvstore-8-readers", point).at_most(1.1) for point in ("100 Mbit", "500 Mbit")),
        turns=2,
    ),
    Case(
        "cpu-per-byte",
        "CPU time for an exchange of 256 MB between 2 workers, over unshaped TCP",
        {"dedicated": LARGE, "colocated": colocated(LARGE)},
        ("kvstore", "kvstore-unencrypted", "gloo"),
        (
            t.cpu_against("kvstore-unencrypted", "dedicated").at_most(1.25),
            t.cpu_against("kvstore-unencrypted", "colocated").at_most(1.25),
            t.cpu_against("gloo", "dedicated").at_most(1.7),
            t.cpu_against("gloo", "colocated").at_most(1.7),
            *t.rates_of_a_core("dedicated"),
        ),
        turns=2,
        letter="I",
    ),
    Case(
        "busy-thread",
        "32 MB beside a Python thread that never rests, 2 workers on one host and over unshaped TCP",
        {"one host": BUSY, "two hosts": replace(BUSY, hosts=2, workers_per_host=1)},
        ("kvstore", "gloo"),
        (t.slowdown("gloo", "one host").at_most(1.5), t.slowdown("gloo", "two hosts").at_most(1.5)),
        turns=2,
    ),
    Case(
        "half-precision",
        "25 million values of float16 and of float32, 2 workers on one host",
        {dtype: replace(ONE_HOST, model="1x25000000", dtype=dtype) for dtype in ("float16", "float32")},
        ("kvstore", "gloo"),
        (t.growth("float16", "float32"), t.speedup("gloo", "float16")),
    ),
    Case(
        "optimizer-step",
        "CPU time of AdamW for 503 small tensors, against torch's own foreach step under DDP",
        {"one host": OPTIMIZER, "100 Mbit": replace(OPTIMIZER, hosts=2, workers_per_host=1, rate_mbit=100)},
        WITH_DDP,
        (t.slowdown("ddp", "one host").at_most(1.5), t.slowdown("ddp", "100 Mbit")),
        turns=2,
    ),
    Case(
        "shards",
        "4 workers sum 256 MB on one server over unshaped TCP; it needs 16 cores to show a gain",
        {f"{n} a server": replace(LARGE, hosts=4, dedicated=1, shards=n, steps=5) for n in (1, 4)},
        US,
        (t.growth("4 a server", "1 a server"),),
    ),
    Case(
        "sharded",
        "a Llama's shapes under FSDP2, 2 hosts of 2 workers at 200 Mbit, emulated compute equal to wire time",
        SHARDED_POINTS,
        ("kvstore", "hsdp"),
        (
            t.speedup("hsdp", "float32").at_least(1.3),
            t.speedup("hsdp", "autocast").at_least(2),
            *(t.speedup_over_ideal_hsdp(*point) for point in SHARDED_POINTS.items()),
        ),
    ),
    Case(
        "gpu",
        "a transformer of 342 MB really computed on GPUs, 2 workers; runs only when named",
        {"one host": GPU, "5 Gbit": replace(GPU, hosts=2, workers_per_host=1, rate_mbit=5000)},
        WITH_DDP,
        (
            *(t.speedup("ddp", point) for point in ("one host", "5 Gbit")),
            *(t.gpu_memory(point).at_most(1.05) for point in ("one host", "5 Gbit")),
        ),
        needs_gpu=True,
    ),
    Case(
        "vgg19",
        "VGG-19 shapes at 1 Gbit, emulated compute equal to wire time, dedicated servers",
        {"": replace(LONG, model="vgg19", rate_mbit=1000, buckets_mb=(5,))},
        WITH_DDP,
        (t.speedup("ddp"), t.times_limit()),
    ),
    Case(
        "link-rate",
        "step time against the link, emulated compute equal to wire time",
        LINKS,
        WITH_DDP,
        (*(t.times_limit(link).at_most(1.15) for link in LINKS), *(t.speedup("ddp", link) for link in LINKS)),
    ),
    Case(
        "reno",
        "emulated compute equal to wire time, dedicated servers, under TCP Reno",
        {"": replace(TRAINING, congestion="reno")},
        WITH_DDP,
        (t.times_limit().at_most(1.15), t.speedup("ddp")),
    ),
    Case(
        "rate-change",
        "1.7 s of emulated compute, while the links go from 2,000 to 250 to 500 Mbit",
        {"": replace(TRAINING, compute_s=1.7, rate_mbit=2000, later_rates_mbit=(250, 500), steps=9)},
        US,
        (t.times_limit().at_most(1.15),),
    ),
    Case(
        "scaling",
        "2 and 4 workers with as many dedicated servers, emulated compute equal to wire time",
        {f"{n} workers": replace(TRAINING, hosts=n, dedicated=n) for n in (2, 4)},
        WITH_DDP,
        tuple(t.speedup("ddp", f"{n} workers") for n in (2, 4)),
    ),
    Case(
        "spare-servers",
        "exchange only, colocated servers and some dedicated ones",
        {f"{k} spare": colocated(EXCHANGE, spare=k) for k in (0, 1, 2)},
        US,
        (t.growth("1 spare", "0 spare").at_most(1), t.growth("2 spare", "1 spare").at_most(1)),
    ),
    Case(
        "two-by-two",
        "exchange only, 2 hosts of 2 workers, colocated servers",
        {"": replace(colocated(EXCHANGE), hosts=2, workers_per_host=2)},
        ("kvstore", "gloo"),
        (t.models_sent().at_most(1.1), t.speedup("gloo")),
    ),
    Case(
        "two-by-four",
        "exchange only, 2 hosts of 4 workers at 2.5 Gbit, colocated servers, in a fixed and an elastic job",
        TWO_BY_FOUR,
        US,
        (
            *(t.models_sent(point).at_most(1.05) for point in TWO_BY_FOUR),
            *(target.at_most(0.8) for point in TWO_BY_FOUR for target in t.busiest_threads(point)),
        ),
    ),
    Case(
        "compression",
        "exchange only at 100 Mbit, 4 workers and 4 dedicated servers, with 1 and 2 bits a value",
        {"": replace(EXCHANGE, rate_mbit=100, steps=2)},
        ("kvstore-1bit", "kvstore-2bit", "gloo"),
        (
            t.speedup_of("kvstore-1bit", "gloo").at_least(6),
            t.speedup_of("kvstore-2bit", "gloo"),
            *(target.at_least(25) for target in t.savings("kvstore-1bit")),
            *(target.at_least(14) for target in t.savings("kvstore-2bit")),
        ),
    ),
    Case(
        "urgent",
        "1 KB behind 100 MB of low priority; and behind 8 workers that send 12 MB each to one server",
        {"behind 100 MB": URGENT, "many senders": replace(URGENT, model="1x3000000", hosts=8, dedicated=1)},
        US,
        (t.urgent_share("behind 100 MB").at_most(0.1), t.urgent_share("many senders").at_most(0.1)),
    ),
    Case(
        "tensor-size",
        "throughput against the size of one tensor, 2 workers on one host",
        {
            size: replace(ONE_HOST, model=f"1x{values}", steps=201 if values < 10**6 else 21)
            for size, values in SIZES.items()
        },
        ("kvstore", "gloo", "mxnet"),
        (*(t.speedup("gloo", size) for size in SIZES), t.slowdown("gloo", "100 KB").at_most(2)),
    ),
    Case(
        "real-cpu",
        "a transformer really computed on the CPU, 2 workers on one host",
        {"": replace(REAL, model="transformer", steps=15, buckets_mb=(5, 25))},
        WITH_DDP,
        (t.slowdown("ddp").at_most(1.05),),
        turns=4,
        quick=True,
    ),
    Case(
        "ten-times",
        "ten times the keys, and ten times the bytes, 2 workers on one host",
        {
            "2,000 keys": replace(ONE_HOST, model="2000x256"),
            "20,000 keys": replace(ONE_HOST, model="20000x256", steps=5),
            "100 MB": replace(ONE_HOST, model="10x2500000"),
            "1 GB": replace(ONE_HOST, model="10x25000000", warmup=1, steps=5),
        },
        US,
        (t.growth("20,000 keys", "2,000 keys").at_most(12), t.growth("1 GB", "100 MB").at_most(12)),
    ),
    Case(
        "many-workers",
        "32 NumPy workers on 32 hosts sum 4 MB on one server, unshaped",
        {"": Scenario("exchange", "10x100000", light=True, hosts=32, dedicated=1, rate_mbit=None)},
        US,
    ),
    Case(
        "server-memory",
        "one summing server and 8 workers, in step, and with one of them 50 rounds ahead",
        {
            "in step": Scenario("exchange", light=True, hosts=8, dedicated=1, rate_mbit=None),
            "50 rounds ahead": RUN_AHEAD,
        },
        US,
        (t.server_memory("in step").at_most(1), t.server_memory("50 rounds ahead").at_most(1)),
    ),
    Case(
        "worker-memory",
        "a worker's memory with a real MLP of 103 MB, and over 2,000 steps of a small one",
        {
            "large": replace(REAL, model="large-mlp", steps=5),
            "2,000 steps": replace(REAL, model="small-mlp", steps=2000),
        },
        WITH_DDP,
        (t.memory_beyond_ddp("large").at_most(1), t.memory_growth("2,000 steps").at_most(2)),
    ),
)
