"""The verbs that act as a worker or a client. `kvserver.cli` lists all verbs, and parses the command line."""

from collections.abc import Sequence

from kvserver import cli


def main(argv: Sequence[str] | None = None) -> int:
    return cli.main(argv, "kvstore")
