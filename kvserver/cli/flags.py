"""The flags and the parsers of flag values that several verbs share."""

import argparse
import contextlib
import math
import re
from collections.abc import Callable

from kvserver.environment import setting
from kvserver.errors import Mismatch
from kvserver.limits import HEARTBEAT_TIMEOUT_S, REPLICAS_MAX, SECONDS_MAX, SERVERS_MAX, WORKERS_MAX
from kvserver.transport.address import DEFAULT_PORT, LOOPBACK, Address

_SIZE = re.compile(r"([0-9]{1,19}(?:\.[0-9]{1,9})?) ?(?:([kmgt])i?)?b?", re.IGNORECASE)


def add_store(parser: argparse.ArgumentParser) -> None:
    """The flags of a verb that connects to a running store."""
    parser.add_argument(
        "--address",
        type=address(DEFAULT_PORT),
        default=setting("KV_ADDRESS") or LOOPBACK,
        metavar="HOST:PORT",
        help=f"the coordinator (default: KV_ADDRESS, or {LOOPBACK}:{DEFAULT_PORT})",
    )
    add_seconds(parser, "--timeout", "how long to wait for the coordinator", HEARTBEAT_TIMEOUT_S)
    add_token_file(parser)


def add_seconds(
    parser: argparse.ArgumentParser, flag: str, text: str, default: float, least: float = 0
) -> None:
    def parse(text: str) -> float:
        if (value := seconds(text)) < least:
            raise argparse.ArgumentTypeError(f"expected at least {least:g} seconds, got {text!r}")
        return value

    parser.add_argument(flag, type=parse, default=default, metavar="S", help=f"{text} (default: {default:g})")


def add_data_port(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data-port", type=port, default=0, metavar="PORT", help="the port for values (default: a free one)")
    add(
        "--advertise",
        type=address(0),
        metavar="HOST[:PORT]",
        help="the address at which workers reach the data port, if it is behind NAT",
    )


def add_encrypt(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--encrypt",
        action=argparse.BooleanOptionalAction,
        help="encrypt values on the network; the coordinator decides for the whole job, and a server with "
        "--encrypt refuses to join an unencrypted job (default: KV_ENCRYPT, or else on)",
    )


def add_replicas(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--replicas",
        type=whole_number(1, REPLICAS_MAX),
        metavar="N",
        help="on how many servers each value is; with 2, the job outlives any one server (default: 1)",
    )


def check_replicas(parser: argparse.ArgumentParser, replicas: int | None, servers: int | None) -> None:
    if (replicas or 1) > (servers or 1):
        parser.error(f"--replicas {replicas} needs at least --servers {replicas}")


def add_token_file(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--token-file", metavar="PATH", help="a file that holds the job's secret (default: KV_TOKEN)"
    )


def whole_number(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"expected a whole number from {low} to {high}, got {text!r}")
        return int(text)

    return parse


port = whole_number(0, 65535)
servers = whole_number(1, SERVERS_MAX)


def size(text: str) -> int:
    """Parse a size into bytes. As in Docker and Slurm, units are powers of 1,024: G, GB and GiB are equal."""
    match = _SIZE.fullmatch(text.strip())
    size_bytes = int(float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower())) if match else 0
    if not 0 < size_bytes < 2**63:
        raise argparse.ArgumentTypeError(f"expected a size such as 8G, 1.5GiB or 512M, got {text!r}")
    return size_bytes


def workers(text: str) -> tuple[int | None, int]:
    """Parse N or MIN:MAX into (minimum, maximum). The minimum is None unless the job is elastic."""
    *least, most = map(whole_number(1, WORKERS_MAX), text.split(":", 1))
    if least and least[0] > most:
        raise argparse.ArgumentTypeError(f"MIN must not be above MAX, got {text!r}")
    return (least[0] if least else None), most


def seconds_or_zero(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) == 0:
            return 0.0
    return seconds(text)


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value <= SECONDS_MAX:
        raise argparse.ArgumentTypeError(
            f"expected a positive number of seconds, up to {SECONDS_MAX:,}, got {text!r}"
        )
    return value


def host(text: str) -> str:
    parsed = address(0)(text)
    if parsed.port:
        raise argparse.ArgumentTypeError(f"expected a host without a port, got {text!r}")
    return parsed.host


def address(default_port: int) -> Callable[[str], Address]:
    def parse(text: str) -> Address:
        try:
            return Address.parse(text, default_port)
        except Mismatch as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse
