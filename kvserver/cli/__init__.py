"""The `kvserver` command. Each subcommand is a module with `add_parser`, which sets the `run` to call."""

import argparse
import logging
import signal
from collections.abc import Sequence

from kvserver import __version__
from kvserver.cli import launch, read_only_token, serve, status
from kvserver.errors import KVStoreError
from kvserver.observe.logs import log_to_stderr

logger = logging.getLogger("kvserver")

_EXAMPLES = """examples:
  kvserver launch --workers 4 --servers 2 -- python train.py     a whole job on this machine
  kvserver serve --bind 10.0.0.1:9091 --workers 4 --servers 2    server 0, which also coordinates
  kvserver serve --join 10.0.0.1:9091                            each further server
  kvserver serve --persistent --data-dir store                   keys that outlive their jobs
  KV_ADDRESS=10.0.0.1:9091 KV_RANK=0 python train.py             each worker
  kvserver status 10.0.0.1:9091                                  how the job is doing

Unless a job listens only on loopback, all its processes need the same secret in KV_TOKEN."""


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    log_to_stderr(f"kvserver {args.name}")
    try:
        code: int = args.run(args)
    except KVStoreError as error:
        logger.error("%s: %s", type(error).__name__, error)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return code


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kvserver",
        description="A parameter server for PyTorch.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"kvserver {__version__}")
    commands = parser.add_subparsers(required=True, dest="name", metavar="COMMAND")
    for command in (serve, launch, status, read_only_token):
        command.add_parser(commands)
    return parser
