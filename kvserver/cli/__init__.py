"""The command line. `kvserver` and `kvstore` are two names for it, with the same verbs and flags.

A verb is a module with `add_arguments(parser)` and `run(parser, args)`, which returns the exit status. Its
docstring is the verb's help. Only the chosen verb's module is imported, so a server loads nothing of kvstore.
"""

import argparse
import importlib
import logging
import signal
import sys
from collections.abc import Sequence
from typing import Any

from kvserver import __version__
from kvserver.errors import KVStoreError
from kvserver.observe.logs import log_to_stderr

logger = logging.getLogger("kvserver")

# Each verb's module, and its line in the list of commands.
VERBS = {
    "run": ("kvstore.cli.run", "run a script for torch's DDP on kvstore, with no line changed"),
    "serve": ("kvserver.cli.serve", "run one server, for one job or for many"),
    "launch": ("kvserver.cli.launch", "run a whole job, on this machine or through ssh on several"),
    "check": ("kvstore.cli.check", "try a cluster's versions, paths and links, and say what is in the way"),
    "status": ("kvserver.cli.status", "show a job's workers and servers, and what they wait for"),
    "ls": ("kvstore.cli.ls", "list a store's keys and published models"),
    "export": ("kvstore.cli.export", "write keys or a published model to a safetensors file"),
    "bench": ("kvstore.cli.bench", "measure the links beside Gloo, and predict a step"),
    "aggregate": ("kvstore.cli.aggregate", "run a site's middle aggregator"),
    "read-only-token": ("kvserver.cli.read_only_token", "print a token with which clients can only read"),
}

_EXAMPLES = """examples:
  torchrun --nproc-per-node 8 -m kvstore run train.py            a script for torch's DDP, unchanged
  kvserver launch --workers 4 --servers 2 -- python train.py     a whole job on this machine
  kvserver launch --hosts a,b --workers 8 -- python train.py     a whole job on two others
  kvstore check --hosts a,b                                      what is in the way of that
  kvserver serve --bind 10.0.0.1:9091 --workers 4 --servers 2    server 0, which also coordinates
  kvserver serve --join 10.0.0.1:9091                            each further server
  kvserver serve --persistent --data-dir store                   keys that outlive their jobs
  KV_ADDRESS=10.0.0.1:9091 KV_RANK=0 python train.py             each worker
  kvserver status 10.0.0.1:9091                                  how the job is doing

kvserver and kvstore are two names for the same command.
Unless a job listens only on loopback, all its processes need the same secret in KV_TOKEN."""


def main(argv: Sequence[str] | None = None, program: str = "kvserver") -> int:
    args = parse(sys.argv[1:] if argv is None else argv, program)
    log_to_stderr(args.parser.prog)
    try:
        code: int = args.run(args.parser, args)
    except KVStoreError as error:
        logger.error("%s: %s", type(error).__name__, error)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return code


def parse(argv: Sequence[str], program: str = "kvserver") -> argparse.Namespace:
    # Without abbreviations, a flag added later cannot break a command line that works today.
    style: dict[str, Any] = {"formatter_class": argparse.RawDescriptionHelpFormatter, "allow_abbrev": False}
    top = argparse.ArgumentParser(program, None, "A parameter server for PyTorch.", _EXAMPLES, **style)
    top.add_argument("--version", action="version", version=f"{program} {__version__}")
    commands = top.add_subparsers(required=True, metavar="COMMAND")
    chosen = next((word for word in argv if not word.startswith("-")), None)
    for verb, (module_name, summary) in VERBS.items():
        parser = commands.add_parser(verb, help=summary, **style)
        if verb == chosen:
            module = importlib.import_module(module_name)
            parser.description = module.__doc__
            parser.set_defaults(run=module.run, parser=parser)
            module.add_arguments(parser)
    return top.parse_args(argv)
