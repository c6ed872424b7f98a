"""`kvserver read-only-token`: prints the token that lets clients read a store, and change nothing."""

import argparse

from kvserver.cli import flags
from kvserver.transport.auth import read_only_token, read_token


def add_parser(commands: flags.Commands) -> None:
    summary = "print the token with which clients can read, but not change, the store of your token"
    flags.add_token_file(flags.add_command(commands, "read-only-token", _run, summary))


def _run(_: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    print(read_only_token(read_token(args.token_file)))
    return 0
