"""The `kvstore` command. Each subcommand is a module with `add_parser`, which sets the `run` to call."""

import argparse
import sys
from collections.abc import Sequence

from kvserver import __version__
from kvserver.errors import KVStoreError
from kvstore.cli import aggregate, bench, contents


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="kvstore", description="Tools that use a store, as workers or clients."
    )
    parser.add_argument("--version", action="version", version=f"kvstore {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    aggregate.add_parser(commands)
    bench.add_parser(commands)
    contents.add_parsers(commands)
    args = parser.parse_args(argv)
    try:
        status: int = args.run(args)
    except KVStoreError as error:
        print(f"kvstore: {type(error).__name__}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
