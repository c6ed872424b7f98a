"""The `kvserver` command."""

import argparse
import contextlib
import json
import logging
import math
import os
import re
import signal
import sys
from collections.abc import Callable, Sequence

from kvserver import __version__
from kvserver.core.control.membership import Elasticity
from kvserver.errors import KVStoreError, Mismatch
from kvserver.launch import launch
from kvserver.limits import HEARTBEAT_TIMEOUT_S, SERVERS_MAX, START_WAIT_S, TIMEOUT_S, WORKERS_MAX
from kvserver.observe.logs import log_to_stderr
from kvserver.processes import READY_PREFIX
from kvserver.server import Server, Settings
from kvserver.status import fetch_status, status_text, watch
from kvserver.transport.address import DEFAULT_PORT, LOOPBACK, Address
from kvserver.transport.auth import read_token, wants_encryption

logger = logging.getLogger("kvserver")

_EXAMPLES = """examples:
  kvserver launch --workers 4 --servers 2 -- python train.py     a whole job on this machine
  kvserver serve --bind 10.0.0.1:9091 --workers 4 --servers 2    server 0, which also coordinates
  kvserver serve --join 10.0.0.1:9091                            each further server
  KV_ADDRESS=10.0.0.1:9091 KV_RANK=0 python train.py             each worker
  kvserver status 10.0.0.1:9091                                  how the job is doing

Off loopback, every process of a job needs the same secret in KV_TOKEN."""
_ENCRYPT = "encrypt the job's values on the network; its other processes follow suit (default: KV_ENCRYPT)"
_SIZE = re.compile(r"([0-9]{1,19}(?:\.[0-9]{1,9})?) ?(?:([kmgt])(?:i?b)?|b)?", re.IGNORECASE)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    log_to_stderr(f"kvserver {args.name}")
    try:
        status: int = args.run(args)
    except KVStoreError as error:
        logger.error("%s: %s", type(error).__name__, error)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status


def _serve(args: argparse.Namespace) -> int:
    if args.join and (args.workers or args.servers):
        args.parser.error("--workers and --servers belong to the coordinator, not to a server that joins it")
    if args.join and args.bind and args.data_port:
        args.parser.error("a joining server has one port: give it in --bind or in --data-port")
    if not args.join and not args.workers:
        args.parser.error("pass --workers N to coordinate a job, or --join HOST:PORT to join one")
    try:
        bind = None if args.bind is None else Address.parse(args.bind, 0 if args.join else DEFAULT_PORT)
    except Mismatch as error:
        args.parser.error(f"argument --bind: {error}")
    if args.metrics_host and args.metrics_port is None:
        args.parser.error("--metrics-host needs --metrics-port")
    metrics_host = args.metrics_host or LOOPBACK
    workers_min, workers = args.workers or (None, 1)
    settings = Settings(
        bind=bind,
        join=args.join,
        workers=workers,
        elasticity=Elasticity(workers_min, args.start_wait, args.anchored) if workers_min else None,
        servers=args.servers or 1,
        data_port=args.data_port,
        advertise=args.advertise,
        token=read_token(args.token_file),
        timeout_s=args.timeout,
        heartbeat_timeout_s=args.heartbeat_timeout,
        updater=args.updater,
        encrypt=args.encrypt or wants_encryption(),
        memory_bytes_max=args.max_memory,
        metrics=None if args.metrics_port is None else Address(metrics_host, args.metrics_port),
        relay=args.relay,
        parent=args.parent,
        journal=args.journal,
    )
    if args.updater:
        # As under `python -m`, modules in the working directory can be named.
        sys.path.append(os.getcwd())
    server = Server(settings)
    try:
        server.run(lambda address: print(f"{READY_PREFIX}{address}", flush=True))
    except KVStoreError:
        if args.quiet:
            return 1
        raise
    return 0


def _launch(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        args.parser.error("name the workers' command, as in: kvserver launch --workers 2 -- python train.py")
    if args.encrypt:
        # The servers and the workers inherit it.
        os.environ["KV_ENCRYPT"] = "1"
    return launch(command, args.workers[1], args.servers, args.port, args.workers[0], args.max_restarts)


def _status(args: argparse.Namespace) -> int:
    token = read_token(args.token_file)
    if args.watch:
        return watch(args.address, token, args.json)
    job = fetch_status(args.address, token)
    print(json.dumps(job, indent=2) if args.json else status_text(job))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kvserver",
        description="A parameter server for PyTorch.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"kvserver {__version__}")
    commands = parser.add_subparsers(required=True, dest="name", metavar="COMMAND")

    def command(name: str, run: Callable[[argparse.Namespace], int], text: str) -> argparse.ArgumentParser:
        # Without abbreviations, a flag added later cannot break a command line that works today.
        sub = commands.add_parser(name, help=text, description=text.capitalize() + ".", allow_abbrev=False)
        sub.set_defaults(run=run, parser=sub)
        return sub

    workers, servers, port = _workers, _integer(1, SERVERS_MAX), _integer(0, 65535)
    token = {"metavar": "PATH", "help": "a file that holds the job's secret (default: KV_TOKEN)"}

    add = command("serve", _serve, "run one server until its job ends").add_argument
    add(
        "--workers",
        type=workers,
        metavar="N|MIN:MAX",
        help="coordinate a job of N workers, or an elastic one that outlives lost workers and takes more",
    )
    add(
        "--start-wait",
        type=_seconds_or_zero,
        default=START_WAIT_S,
        metavar="S",
        help="how long an elastic job that has MIN workers waits for MAX (default: %(default)g)",
    )
    add("--servers", type=servers, metavar="N", help="servers in the job, this one included (default: 1)")
    add(
        "--join",
        type=_address(DEFAULT_PORT),
        metavar="HOST:PORT",
        help="join the coordinator at this address",
    )
    add(
        "--bind",
        metavar="HOST:PORT",
        help=f"where to listen; port 0 picks a free one (default: {LOOPBACK}:{DEFAULT_PORT}, or with --join "
        "a free port on the interface that leads to the coordinator)",
    )
    add("--data-port", type=port, default=0, metavar="PORT", help="the port for values (default: a free one)")
    add(
        "--advertise",
        type=_address(0),
        metavar="HOST[:PORT]",
        help="where workers find that port, behind NAT",
    )
    add("--token-file", metavar=token["metavar"], help=token["help"])
    add(
        "--timeout",
        type=_seconds,
        default=TIMEOUT_S,
        metavar="S",
        help="how long --join waits for the coordinator to appear (default: %(default)g)",
    )
    add(
        "--heartbeat-timeout",
        type=_seconds,
        default=HEARTBEAT_TIMEOUT_S,
        metavar="S",
        help="how long a silent coordinator counts as alive (default: %(default)g)",
    )
    add(
        "--updater",
        default="",
        metavar="MODULE:FUNCTION",
        help="update keys outside any scope by function(key, gradient, weight), which changes weight in "
        "place; give it to every server",
    )
    add("--encrypt", action="store_true", help=_ENCRYPT)
    add(
        "--max-memory",
        type=_size,
        metavar="SIZE",
        help="refuse keys whose values and running totals would take more than this on this server, such as "
        "8G or 512M; an optimizer's state comes on top (default: no limit)",
    )
    add(
        "--metrics-port", type=port, metavar="PORT", help="serve Prometheus metrics there; 0 picks a free one"
    )
    add(
        "--metrics-host",
        type=_host,
        metavar="HOST",
        help=f"where to serve them, to anyone who can reach it (default: {LOOPBACK})",
    )
    # For servers that we start ourselves: the workers report why a job failed, and a parent may die.
    add("--quiet", action="store_true", help=argparse.SUPPRESS)
    add("--relay", default="", help=argparse.SUPPRESS)
    add("--anchored", action="store_true", help=argparse.SUPPRESS)
    add("--parent", type=int, help=argparse.SUPPRESS)
    add("--journal", type=int, help=argparse.SUPPRESS)

    add = command("launch", _launch, "run a whole job on this machine").add_argument
    add(
        "--workers",
        type=workers,
        default=(None, 1),
        metavar="N|MIN:MAX",
        help="how many times to run the command; MIN:MAX starts MAX, as an elastic job (default: 1)",
    )
    add("--servers", type=servers, default=1, metavar="N", help="how many servers to start (default: 1)")
    add("--port", type=port, default=0, help="the coordinator's port (default: a free one)")
    add(
        "--max-restarts",
        type=_integer(0, 10**9),
        default=0,
        metavar="N",
        help="how often to replace a lost worker of an elastic job, or to restart a failed job (default: 0)",
    )
    add("--encrypt", action="store_true", help=_ENCRYPT)
    add("command", nargs=argparse.REMAINDER, metavar="-- COMMAND ...", help="what each worker runs")

    add = command("status", _status, "show a job's workers and servers, and what they wait for").add_argument
    add(
        "address",
        type=_address(DEFAULT_PORT),
        nargs="?",
        default=os.environ.get("KV_ADDRESS") or LOOPBACK,
        metavar="HOST:PORT",
        help=f"the coordinator (default: KV_ADDRESS, or {LOOPBACK}:{DEFAULT_PORT})",
    )
    add("--watch", action="store_true", help="show it anew each second, until the job ends")
    add("--json", action="store_true", help="print JSON; with --watch, one object a line")
    add("--token-file", metavar=token["metavar"], help=token["help"])
    return parser


def _integer(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"expected a whole number from {low} to {high}, got {text!r}")
        return int(text)

    return parse


def _size(text: str) -> int:
    """As for Docker and Slurm, each unit is 1,024 of the last, however it is spelled."""
    match = _SIZE.fullmatch(text.strip())
    size_bytes = int(float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower())) if match else 0
    if not 0 < size_bytes < 2**63:
        raise argparse.ArgumentTypeError(f"expected a size such as 8G, 1.5GiB or 512M, got {text!r}")
    return size_bytes


def _workers(text: str) -> tuple[int | None, int]:
    """The least number, if the job is elastic, and the greatest."""
    *least, most = map(_integer(1, WORKERS_MAX), text.split(":", 1))
    if least and least[0] > most:
        raise argparse.ArgumentTypeError(f"MIN must not be above MAX, got {text!r}")
    return (least[0] if least else None), most


def _seconds_or_zero(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) == 0:
            return 0.0
    return _seconds(text)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number of seconds, got {text!r}")
    return seconds


def _host(text: str) -> str:
    address = _address(0)(text)
    if address.port:
        raise argparse.ArgumentTypeError(f"expected a host without a port, got {text!r}")
    return address.host


def _address(default_port: int) -> Callable[[str], Address]:
    def parse(text: str) -> Address:
        try:
            return Address.parse(text, default_port)
        except Mismatch as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse
