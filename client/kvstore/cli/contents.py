"""`kvstore ls` and `kvstore export`: what a store holds, as a list or as a safetensors file."""

import argparse
import json
from pathlib import Path

from kvserver.cli import flags
from kvserver.errors import UnknownKey
from kvserver.limits import HEARTBEAT_TIMEOUT_S, TIMEOUT_S
from kvserver.observe.display import aligned, printable
from kvserver.observe.stats import size_text
from kvserver.transport.address import DEFAULT_PORT, LOOPBACK
from kvserver.transport.auth import read_token
from kvstore.store import Client, KeyInfo, connect


def add_parsers(commands: flags.Commands) -> None:
    ls = flags.add_command(commands, "ls", _ls, "list a store's keys and published models")
    ls.add_argument("--json", action="store_true", help="print one JSON object for each")
    export = flags.add_command(
        commands, "export", _export, "write keys or a published model to a safetensors file"
    )
    export.add_argument("file", type=Path)
    export.add_argument(
        "keys",
        nargs="*",
        metavar="KEY",
        help="as `ls` names them; a model alone keeps its own names (default: all)",
    )
    for parser in (ls, export):
        parser.add_argument(
            "--address",
            metavar="HOST:PORT",
            help=f"the coordinator (default: KV_ADDRESS, or {LOOPBACK}:{DEFAULT_PORT})",
        )
        parser.add_argument(
            "--timeout",
            type=flags.seconds,
            default=HEARTBEAT_TIMEOUT_S,
            metavar="S",
            help="how long to wait for the store to appear (default: %(default)g)",
        )
        flags.add_token_file(parser)


def _connect(args: argparse.Namespace) -> Client:
    kv = connect(args.address, read_token(args.token_file), args.timeout)
    kv._engine.waits.timeout_s = max(args.timeout, TIMEOUT_S)  # A large key may take long.
    return kv


def _path(info: KeyInfo) -> str:
    return "/".join([*info.scope, str(info.key)])


def _ls(_: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    with _connect(args) as kv:
        infos = kv._list_nested()
    if args.json:
        lines = [json.dumps(info._asdict()) for info in infos]
    else:
        rows = [
            [
                printable(_path(info)),
                "-" if None in (info.shape or ()) else size_text(info.nbytes),
                _kind(info),
            ]
            for info in infos
        ]
        lines = aligned([["key", "size", "holds"], *rows])
    for line in lines:
        print(line)
    return 0


def _kind(info: KeyInfo) -> str:
    if info.version is not None:
        return f"a published model, version {info.version}"
    return f"{'a table of ' * info.sparse}{info.dtype} {list(info.shape or ())}"


def _export(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    if args.file.suffix != ".safetensors":
        parser.error(f"the file comes first, and its name ends in .safetensors, but got {str(args.file)!r}")
    with _connect(args) as kv:
        infos = [info for info in kv._list_nested() if not args.keys or _path(info) in args.keys]
        if unknown := set(args.keys) - set(map(_path, infos)):
            raise UnknownKey(f"the store has no key {min(unknown)!r}. `kvstore ls` lists those that it has.")
        if not infos:
            raise UnknownKey("the store has no keys. To export a model that is being trained, publish it.")
        count = kv._export(args.file.expanduser(), infos)
    print(f"wrote {count:,} tensor{'s' * (count != 1)} to {args.file}")
    return 0
