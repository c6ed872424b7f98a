"""Run a middle aggregator: average one site's changes, and send one copy upward. It needs no model code.

Trainers, or lower aggregators, connect to --bind. It prints `listening on HOST:PORT` once they can, and exits
with status 0 when the top aggregator stops.

examples:
  kvstore aggregate --upstream 127.0.0.1:9091 --bind 127.0.0.1:9092
  kvstore aggregate --upstream top.example.org:9091 --upstream-token-file top.token \\
                    --bind 10.0.0.1:9091 --token-file site.token --round-timeout 600
"""

import argparse
import json
import logging
from typing import Any

from kvserver.cli import flags
from kvserver.errors import Mismatch
from kvserver.launch.processes import READY_PREFIX
from kvserver.limits import HEARTBEAT_TIMEOUT_S, TIMEOUT_S
from kvserver.transport.address import DEFAULT_PORT, LOOPBACK
from kvserver.transport.auth import read_token

_SECONDS = {
    "join_timeout": "how long to wait for a trainer before sending a dummy update (default: 60)",
    "round_timeout": "close a round after this long, with those who have reported (default: wait for all)",
    "rejoin_timeout": "how long to wait for a lost upstream to come back (default: 300)",
    "timeout": f"the limit on every other wait (default: {TIMEOUT_S:g})",
    "heartbeat_timeout": f"how long a silent peer counts as alive (default: {HEARTBEAT_TIMEOUT_S:g})",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--upstream", required=True, metavar="HOST:PORT", help="the top, or another middle aggregator")
    add(
        "--bind",
        default=f"{LOOPBACK}:{DEFAULT_PORT}",
        metavar="HOST:PORT",
        help="where to listen; port 0 picks a free one (default: %(default)s)",
    )
    add("--token-file", metavar="PATH", help="file with the token of the tier below (default: KV_TOKEN)")
    add("--upstream-token-file", metavar="PATH", help="the same for the tier above (default: KV_TOKEN)")
    add("--trainers", type=int, metavar="N", help="trainers to wait for before the first round (default: 1)")
    for name, text in _SECONDS.items():
        add(f"--{name.replace('_', '-')}", type=float, metavar="S", help=text)
    add(
        "--compression",
        type=_compression,
        metavar="JSON",
        help='for the changes that come from below: a type, or settings such as {"type": "qbit", "bits": 4}',
    )
    flags.add_encrypt(parser)
    flags.add_data_port(parser)
    add("--quiet", action="store_true", help="log only warnings, and no line for each round")


def _compression(text: str) -> Any:
    try:
        return {"type": text} if text.isalnum() else json.loads(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a type or JSON, got {text!r}") from None


def run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    # Imported here because it imports torch, which the other commands load only if they need it.
    from kvstore.federated import MiddleAggregator

    level = logging.WARNING if args.quiet else logging.INFO
    # It is a worker of two jobs, so a rank before each line would only confuse.
    logging.basicConfig(level=level, format=f"{parser.prog}: %(message)s", force=True)
    names = ("trainers", "compression", "encrypt", "data_port", *_SECONDS)
    given = {name: value for name in names if (value := getattr(args, name)) is not None}
    given.update(token=read_token(args.token_file), upstream_token=read_token(args.upstream_token_file))
    try:
        aggregator = MiddleAggregator(
            args.upstream, args.bind, advertise=args.advertise and str(args.advertise), **given
        )
    except Mismatch as error:
        parser.error(str(error))
    print(f"{READY_PREFIX}{aggregator.listen()}", flush=True)
    aggregator.run()
    return 0
