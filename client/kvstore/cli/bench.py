"""Measure the latency and throughput of pushpull, by tensor size or for a model's shapes.

Each round sums float32 tensors over all workers, and lasts from a barrier until the slowest worker has the
sums, which are then checked. Throughput is the tensors' bytes over the median time: each worker sends that
much a second, and receives as much.

With --address or KV_ADDRESS, or under a launcher, this process is one worker of that job: run the same
command for every worker, and rank 0 prints. Otherwise it starts a job on this machine.

examples:
  kvstore bench
  kvstore bench --workers 4 --servers 2 --model resnet50 --json
  kvstore bench --address 10.0.0.1:9091 --sizes 4K 1M 64M
  torchrun --nnodes 2 --nproc-per-node 4 ... -m kvstore bench
"""

import argparse
import json
import sys
from dataclasses import asdict
from functools import partial

from kvserver.cli import flags
from kvserver.errors import Mismatch
from kvserver.launch.launcher import launch
from kvserver.limits import SERVERS_MAX, WORKERS_MAX
from kvstore.cli.measure import Measurement, measure
from kvstore.cli.shapes import MODELS, Shape, parameter_shapes
from kvstore.job.launchers import find_launch, variable
from kvstore.store import create

DEFAULT_SIZES = ("1K", "16K", "256K", "4M", "64M")
DEFAULT_WORKERS, DEFAULT_SERVERS = 2, 1
ROUNDS_MAX = 100_000
UNITS = {"G": 2**30, "M": 2**20, "K": 2**10, "": 1}
VALUE_BYTES = 4
SIZE_BYTES_MAX = 16 * UNITS["G"]
HEADER = f"{'':<10}{'tensors':>8}{'bytes':>15}{'median ms':>12}{'min ms':>12}{'max ms':>12}{'MB/s':>10}"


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


def add_parser(commands: flags.Commands) -> None:
    parser = flags.add_command(commands, "bench", _run, "measure latency and throughput", __doc__)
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
    add = partial(parser.add_argument, metavar="N")
    add(
        "--rounds",
        type=flags.whole_number(1, ROUNDS_MAX),
        default=10,
        help="timed rounds (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--address", metavar="HOST:PORT", help="join this running job")
    for name, most, default in (
        ("workers", WORKERS_MAX, DEFAULT_WORKERS),
        ("servers", SERVERS_MAX, DEFAULT_SERVERS),
    ):
        add(
            f"--{name}",
            type=flags.whole_number(1, most),
            help=f"start a job with N {name} (default: {default})",
        )


def _run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    if args.workers or args.servers:
        if args.address is not None:
            parser.error("--address joins a running job, so it cannot go with --workers or --servers")
    elif args.address is not None or variable("KV_ADDRESS") or find_launch():
        _work(args)
        return 0
    what = ["--model", args.model] if args.model else ["--sizes", *map(str, args.sizes)]
    command = [sys.executable, "-m", "kvstore", "bench", *what, "--rounds", str(args.rounds)]
    if args.json:
        command.append("--json")
    return launch(command, args.workers or DEFAULT_WORKERS, args.servers or DEFAULT_SERVERS)


def _work(args: argparse.Namespace) -> None:
    rows: dict[str, list[Shape]] = {format_size(size): [(size // VALUE_BYTES,)] for size in args.sizes}
    if args.model:
        rows = {args.model: list(parameter_shapes(MODELS[args.model]()).values())}
    with create(address=args.address) as kv:
        plans = kv.all_gather_object(f"{args.rounds} rounds of {', '.join(rows)}")
        for rank, plan in enumerate(plans):
            if plan != plans[0]:
                raise Mismatch(
                    f"rank 0 is to measure {plans[0]}, but rank {rank} {plan}. Pass the same options."
                )
        prints_table = kv.is_main and not args.json
        if prints_table:
            print(
                f"pushpull of float32; workers: {kv.num_workers}, rounds: {args.rounds}\n{HEADER}", flush=True
            )
        results = []
        for name, shapes in rows.items():
            results.append(measure(kv, name, shapes, args.rounds))
            if prints_table:
                print(_table_row(results[-1]), flush=True)
        if kv.is_main and args.json:
            document = {
                "workers": kv.num_workers,
                "rounds": args.rounds,
                "results": list(map(asdict, results)),
            }
            print(json.dumps(document))


def _table_row(row: Measurement) -> str:
    times = "".join(f"{1000 * seconds:>12.3f}" for seconds in (row.median_s, row.min_s, row.max_s))
    return f"{row.name:<10}{row.tensors:>8}{row.bytes:>15,}{times}{row.bytes_per_s / 1e6:>10.1f}"
