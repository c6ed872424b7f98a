"""List a store's keys and published models, in all scopes."""

import argparse
import json

from kvserver.cli import flags
from kvserver.limits import TIMEOUT_S
from kvserver.observe.display import aligned, printable
from kvserver.observe.stats import size_text
from kvserver.transport.auth import read_token
from kvstore.store import Client, KeyInfo, connect, lowlevel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object for each")
    flags.add_store(parser)


def run(_: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    with open_store(args) as kv:
        infos = lowlevel.list_nested(kv)
    table = [["key", "size", "holds"], *map(_row, infos)]
    for line in (json.dumps(info._asdict()) for info in infos) if args.json else aligned(table):
        print(line)
    return 0


def open_store(args: argparse.Namespace) -> Client:
    kv = connect(str(args.address), read_token(args.token_file), args.timeout)
    lowlevel.job(kv).set_timeout(max(args.timeout, TIMEOUT_S))  # A large key may take long.
    return kv


def path_of(info: KeyInfo) -> str:
    return "/".join([*info.scope, str(info.key)])


def _row(info: KeyInfo) -> list[str]:
    holds = f"{'a table of ' * info.sparse}{info.dtype} {list(info.shape or ())}"
    return [
        printable(path_of(info)),
        "-" if None in (info.shape or ()) else size_text(info.nbytes),
        holds if info.version is None else f"a published model, version {info.version}",
    ]
