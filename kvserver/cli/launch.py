"""Run a whole job on this machine: its servers, and a command for each worker."""

import argparse
import os

from kvserver.cli import flags
from kvserver.launch.launcher import launch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--workers",
        type=flags.workers,
        default=(None, 1),
        metavar="N|MIN:MAX",
        help="how many workers to start; MIN:MAX starts MAX workers as an elastic job (default: 1)",
    )
    add(
        "--servers", type=flags.servers, default=1, metavar="N", help="how many servers to start (default: 1)"
    )
    flags.add_replicas(parser)
    add("--port", type=flags.port, default=0, help="the coordinator's port (default: a free one)")
    add(
        "--max-restarts",
        type=flags.whole_number(0, 10**9),
        default=0,
        metavar="N",
        help="how many times to restart a failed job, or replace an elastic job's lost worker or, with "
        "replicas, a lost server (default: 0)",
    )
    flags.add_encrypt(parser)
    add("command", nargs=argparse.REMAINDER, metavar="-- COMMAND ...", help="what each worker runs")


def run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        parser.error("name the workers' command, as in: kvserver launch --workers 2 -- python train.py")
    flags.check_replicas(parser, args)
    if args.encrypt is not None:
        # The servers and the workers inherit it.
        os.environ["KV_ENCRYPT"] = str(int(args.encrypt))
    return launch(
        command,
        args.workers[1],
        args.servers,
        args.port,
        args.workers[0],
        args.max_restarts,
        args.replicas or 1,
    )
