"""Find out whether kvstore helps on your links: measure pushpull beside Gloo's all-reduce, which DDP uses.

Each round sums float32 tensors over all workers, and lasts from a barrier until the slowest worker has the
sums, which are then checked. Throughput is the tensors' bytes over the median time: each worker both sends
and receives at that rate. The values are noise, like gradients under bfloat16 autocast, and "packed" is the
share of their bytes that crossed the network. For training without autocast, pass --gradients float32.

With --compute, it also predicts a training step from the measurement, under kvstore and under DDP.

With --address or KV_ADDRESS, or under a launcher, this process is one worker of that job: run the same
command for every worker, and rank 0 prints. Otherwise it starts a job on this machine.

examples:
  kvstore bench
  kvstore bench --workers 4 --servers 2 --model resnet50 --json
  kvstore bench --address 10.0.0.1:9091 --sizes 4K 1M 64M
  torchrun --nnodes 2 --nproc-per-node 4 ... -m kvstore bench --model-size 1.4G --compute 0.8
"""

import argparse
import json
import math
import sys
from dataclasses import asdict
from functools import partial

from kvserver.cli import flags
from kvserver.environment import variable
from kvserver.errors import Mismatch
from kvserver.launch.cluster import LOCAL, Cluster
from kvserver.launch.job import JobRequest
from kvserver.launch.launcher import launch
from kvserver.limits import SERVERS_MAX, WORKERS_MAX
from kvserver.transport import shared_memory
from kvserver.transport.address import host_id
from kvserver.transport.auth import read_token
from kvserver.transport.interfaces import ListenOptions, own_address_toward
from kvstore.cli.gloo import Gloo, Unavailable
from kvstore.cli.measure import GRADIENTS, Measurement, measure, through_store
from kvstore.cli.model_shapes import MODELS, Shape, parameter_shapes
from kvstore.cli.prediction import Prediction
from kvstore.store import KVStore, create, has_launcher, lowlevel

DEFAULT_SIZES = ("1K", "16K", "256K", "4M", "64M")
DEFAULT_WORKERS, DEFAULT_SERVERS = 2, 1
ROUNDS_MAX = 100_000
UNITS = {"G": 2**30, "M": 2**20, "K": 2**10, "": 1}
VALUE_BYTES = 4
SIZE_BYTES_MAX = 16 * UNITS["G"]
HEADER = f"{'':<10}{'tensors':>8}{'bytes':>15}{'median ms':>12}{'min ms':>12}{'max ms':>12}{'MB/s':>10}"
HEADER += f"{'packed':>8}"
GLOO_HEADER = f"{'Gloo ms':>12}{'speed-up':>10}"
# For a larger model, only this many bytes are measured, in tensors of a typical size.
SAMPLE_BYTES_MAX, SAMPLE_TENSOR_BYTES = 128 * UNITS["M"], 4 * UNITS["M"]
PATHS = {
    "network": "",
    "shared memory": "All processes share one host: this measures shared memory, not a network.",
    "loopback": "All processes share one host: this measures its loopback, not a network.",
    "network to the servers": "The workers share one host: our values cross the network, but not Gloo's.",
}


def parse_size(text: str) -> int:
    size = flags.size(text)
    if size % VALUE_BYTES or size > SIZE_BYTES_MAX:
        raise argparse.ArgumentTypeError(
            f"expected a multiple of {VALUE_BYTES} bytes (one float32), up to 16G, got {text!r}"
        )
    return size


def format_size(size: int) -> str:
    unit = next(unit for unit, factor in UNITS.items() if size % factor == 0)
    return f"{size // UNITS[unit]} {unit}{'i' if unit else ''}B"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group()
    what.add_argument(
        "--sizes",
        nargs="+",
        type=parse_size,
        default=list(map(parse_size, DEFAULT_SIZES)),
        metavar="BYTES",
        help=f"one tensor of each size; K is 1,024 (default: {' '.join(DEFAULT_SIZES)})",
    )
    what.add_argument("--model", choices=MODELS, help="all of this model's parameters in one call")
    what.add_argument(
        "--model-size",
        type=flags.size,
        metavar="BYTES",
        help=f"a model with so many bytes of gradients; up to {format_size(SAMPLE_BYTES_MAX)} are measured",
    )
    parser.add_argument(
        "--compute",
        type=flags.seconds,
        metavar="S",
        help="predict a step of --model or --model-size, given one worker's forward plus backward time",
    )
    parser.add_argument(
        "--gradients",
        choices=GRADIENTS,
        default="autocast",
        help="what the values are like (default: %(default)s)",
    )
    parser.add_argument("--no-gloo", action="store_true", help="measure only kvstore")
    add = partial(parser.add_argument, metavar="N")
    add(
        "--rounds",
        type=flags.whole_number(1, ROUNDS_MAX),
        default=10,
        help="timed rounds (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--address", metavar="HOST:PORT", help="join this running job")
    flags.add_token_file(parser)
    for name, most, default in (
        ("workers", WORKERS_MAX, DEFAULT_WORKERS),
        ("servers", SERVERS_MAX, DEFAULT_SERVERS),
    ):
        add(
            f"--{name}",
            type=flags.whole_number(1, most),
            help=f"start a job with N {name} (default: {default})",
        )


def run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    if args.compute and not (args.model or args.model_size):
        parser.error("--compute needs --model or --model-size")
    if args.workers or args.servers:
        if args.address is not None:
            parser.error("--address joins a running job, so it cannot go with --workers or --servers")
    elif args.address is not None or variable("KV_ADDRESS") or has_launcher():
        _work(args)
        return 0
    command = [sys.executable, "-m", "kvstore", "bench", f"--rounds={args.rounds}"]
    command.append(f"--gradients={args.gradients}")
    command += ["--json"] * args.json + ["--no-gloo"] * args.no_gloo
    given = {"--model": args.model, "--model-size": args.model_size, "--compute": args.compute}
    command += [f"{flag}={value}" for flag, value in given.items() if value]
    if not (args.model or args.model_size):
        command += ["--sizes", *map(str, args.sizes)]
    job = JobRequest(command, {LOCAL: args.workers or DEFAULT_WORKERS}, [], args.servers or DEFAULT_SERVERS)
    with Cluster.local() as cluster:
        return launch(job, cluster)


def _work(args: argparse.Namespace) -> None:
    rows = _rows(args)
    with create(address=args.address, token=args.token_file and read_token(args.token_file)) as kv:

        def say(text: str) -> None:
            if text and kv.is_main and not args.json:
                print(text, flush=True)

        plan = f"{args.rounds} rounds of {', '.join(rows)}{' without Gloo' * args.no_gloo}"
        _check_plans(kv, plan + " with --gradients float32" * (args.gradients == "float32"))
        path, gloo = _path(kv), None if args.no_gloo else _join_gloo(kv)
        kind = "float32 as under autocast" if args.gradients == "autocast" else "float32"
        say(f"pushpull of {kind}; workers: {kv.num_workers}, rounds: {args.rounds}")
        say(PATHS[path])
        say(HEADER + (GLOO_HEADER if gloo else ""))
        results, prediction = [], None
        for name, shapes in rows.items():
            timed = partial(measure, kv, rounds=args.rounds, gradients=args.gradients)
            ours = timed(name, through_store(kv, name, shapes))
            theirs = timed(f"{name} under Gloo", gloo.exchange(shapes)) if gloo else None
            results.append({**asdict(ours), "gloo_median_s": theirs and theirs.median_s})
            say(_table_row(ours, theirs))
        if args.compute:
            model_bytes = args.model_size or ours.bytes
            gloo_s = model_bytes / theirs.bytes_per_s if theirs else None
            prediction = Prediction.of(model_bytes, args.compute, model_bytes / ours.bytes_per_s, gloo_s)
            say(f"\n{prediction}")
        if kv.is_main and args.json:
            job = {
                "workers": kv.num_workers,
                "rounds": args.rounds,
                "gradients": args.gradients,
                "path": path,
            }
            print(json.dumps({**job, "results": results, "prediction": prediction and asdict(prediction)}))


def _rows(args: argparse.Namespace) -> dict[str, list[Shape]]:
    if args.model:
        return {args.model: list(parameter_shapes(MODELS[args.model]()).values())}
    if args.model_size:
        values = math.ceil(min(args.model_size, SAMPLE_BYTES_MAX) / VALUE_BYTES)
        each = SAMPLE_TENSOR_BYTES // VALUE_BYTES
        return {"model": [(min(each, values - start),) for start in range(0, values, each)]}
    return {format_size(size): [(size // VALUE_BYTES,)] for size in args.sizes}


def _check_plans(kv: KVStore, own: str) -> None:
    plans = kv.all_gather_object(own)
    for rank, plan in enumerate(plans):
        if plan != plans[0]:
            raise Mismatch(f"rank 0 is to measure {plans[0]}, but rank {rank} {plan}. Pass the same options.")


def _path(kv: KVStore) -> str:
    """How the values travel, as a key of `PATHS`."""
    if len(set(kv.all_gather_object(host_id()))) > 1:
        return "network"
    if lowlevel.job(kv).remote_servers():
        return "network to the servers"
    return "shared memory" if shared_memory.enabled() else "loopback"


def _join_gloo(kv: KVStore) -> Gloo | None:
    """Set up Gloo. A worker with no remote server takes its address from its route to another worker."""
    addresses = (own_address_toward(address.host) for address in lowlevel.job(kv).remote_servers())
    own = ListenOptions.read().host or next(filter(None, addresses), "")
    others = kv.all_gather_object(own)
    try:
        return Gloo(kv, own or next(filter(None, map(own_address_toward, others)), ""))
    except Unavailable as error:
        if kv.is_main:
            print(
                f"kvstore: Gloo is left out, since it cannot connect the workers ({error})", file=sys.stderr
            )
        return None


def _table_row(ours: Measurement, gloo: Measurement | None) -> str:
    times = "".join(f"{1000 * seconds:>12.3f}" for seconds in (ours.median_s, ours.min_s, ours.max_s))
    row = f"{ours.name:<10}{ours.tensors:>8}{ours.bytes:>15,}{times}{ours.bytes_per_s / 1e6:>10.1f}"
    row += f"{ours.packing_ratio:>8.0%}"
    return row + (f"{1000 * gloo.median_s:>12.3f}{gloo.median_s / ours.median_s:>9.2f}×" if gloo else "")
