"""Print the token with which clients can read, but not change, the store of your token."""

import argparse

from kvserver.cli import flags
from kvserver.transport.auth import read_only_token, read_token

add_arguments = flags.add_token_file


def run(_: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    print(read_only_token(read_token(args.token_file)))
    return 0
