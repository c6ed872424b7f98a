"""Write a store's keys, or a published model, to a safetensors file."""

import argparse
from pathlib import Path

from kvserver.cli import flags
from kvserver.errors import UnknownKey
from kvstore.cli.ls import open_store, path_of
from kvstore.store import lowlevel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path)
    text = "as `ls` names them; a model alone keeps its own names (default: all)"
    parser.add_argument("keys", nargs="*", metavar="KEY", help=text)
    flags.add_store(parser)


def run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    if args.file.suffix != ".safetensors":
        parser.error(f"the file comes first, and its name ends in .safetensors, but got {str(args.file)!r}")
    with open_store(args) as kv:
        infos = [info for info in lowlevel.list_nested(kv) if not args.keys or path_of(info) in args.keys]
        if unknown := set(args.keys) - set(map(path_of, infos)):
            raise UnknownKey(f"the store has no key {min(unknown)!r}. `kvstore ls` lists those that it has.")
        if not infos:
            raise UnknownKey("the store has no keys. To export a model that is being trained, publish it.")
        count = lowlevel.export_keys(kv, args.file.expanduser(), infos)
    print(f"wrote {count:,} tensor{'s' * (count != 1)} to {args.file}")
    return 0
