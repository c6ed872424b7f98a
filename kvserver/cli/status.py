"""Show a job's workers and servers, and what they wait for."""

import argparse
import json
import os
import sys

from kvserver.cli import flags
from kvserver.observe.display import JobStatus, status_text
from kvserver.observe.status import fetch_status
from kvserver.transport.address import DEFAULT_PORT, Address
from kvserver.transport.auth import read_token


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    flags.add_store(parser)
    add("given", type=flags.address(DEFAULT_PORT), nargs="?", metavar="HOST:PORT", help="short for --address")
    add("--watch", action="store_true", help="refresh every second until the job ends")
    add("--json", action="store_true", help="print JSON; with --watch, one object a line")


def run(_: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    address, token = args.given or args.address, read_token(args.token_file)
    if args.watch:
        return _watch(address, token, args.timeout, args.json)
    job = fetch_status(address, token, args.timeout)
    print(json.dumps(job, indent=2) if args.json else status_text(job))
    return 0


def _watch(address: Address, token: str, timeout_s: float, as_json: bool) -> int:
    """Show the status once a second until the job has ended. Returns 1 if it failed."""

    def write(job: JobStatus) -> None:
        print(json.dumps(job) if as_json else f"{status_text(job)}\n", flush=True)

    try:
        if as_json or not sys.stdout.isatty() or os.environ.get("TERM") == "dumb":
            job = fetch_status(address, token, timeout_s, write)
        else:
            from kvserver.observe.live import live_view

            with live_view() as show:
                job = fetch_status(address, token, timeout_s, show)
    except BrokenPipeError:
        # The reader closed the pipe, as `head` does. Redirect stdout, or Python's flush at exit would fail
        # too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    return 1 if job["error"] else 0
