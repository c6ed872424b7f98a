"""The flags that name a job's hosts, and say how to reach them. `launch` and `check` share them."""

import argparse
import os
import re
import shlex
from collections.abc import Callable

from kvserver.cli import flags
from kvserver.errors import Mismatch
from kvserver.launch.cluster import LOCAL
from kvserver.launch.hostfile import Slots, parse_hosts, read_hostfile, spread_workers
from kvserver.launch.job import JobRequest
from kvserver.launch.remote.login import Login
from kvserver.launch.remote.ssh import SshCluster
from kvserver.transport.interfaces import fixed_port

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def add_host_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several machines, through ssh")
    add, add_one_of = group.add_argument, group.add_mutually_exclusive_group().add_argument
    add_one_of(
        "--hosts",
        type=_hosts_from(parse_hosts),
        metavar="HOST[:SLOTS],...",
        help="the workers' hosts, as ssh knows them; SLOTS is how many workers a host has room for",
    )
    add_one_of(
        "--hostfile",
        dest="hosts",
        type=_hosts_from(read_hostfile),
        metavar="PATH",
        help="the same from a file, as MPI and DeepSpeed have: a line such as `node1 slots=8` for each host",
    )
    add(
        "--server-hosts",
        type=_hosts_from(parse_hosts),
        metavar="HOST,...",
        help="the servers' hosts (default: each of the workers' hosts that the others can reach)",
    )
    add(
        "--port",
        type=flags.whole_number(0, 65534),
        help="the coordinator's port; across hosts, values then use the next one (default: KV_PORT across "
        "hosts, or free ports)",
    )
    add(
        "--env",
        "-x",
        type=_variable,
        action="append",
        default=[],
        metavar="NAME[=VALUE]",
        help="pass on a variable, or set one; those of kvserver, Python, torch, NCCL and Gloo are always "
        "passed",
    )
    add("--folder", default="", metavar="PATH", help="where the workers run (default: the current folder)")
    add("--python", default="", metavar="PATH", help="the Python that has kvserver there (default: this one)")
    add(
        "--ssh",
        type=_command,
        default=("ssh",),
        metavar="COMMAND",
        help="such as 'ssh -i key' (default: ssh)",
    )


def names_hosts(args: argparse.Namespace) -> bool:
    return bool(args.hosts or args.server_hosts)


def request_for(args: argparse.Namespace, command: list[str], workers: int | None = None) -> JobRequest:
    """Without --hosts, the workers are on this machine."""
    port = fixed_port() if args.port is None and names_hosts(args) else args.port or 0
    counts = spread_workers(args.hosts or {LOCAL: None}, workers)
    return JobRequest(command, counts, list(args.server_hosts or ()), port=port)


def ssh_cluster(args: argparse.Namespace, job: JobRequest) -> SshCluster:
    return SshCluster(job, Login(args.ssh, args.folder, args.python), dict(args.env))


def _hosts_from(read: Callable[[str], Slots]) -> Callable[[str], Slots]:
    def parse(text: str) -> Slots:
        try:
            return read(text)
        except Mismatch as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse


def _variable(text: str) -> tuple[str, str]:
    name, has_value, value = text.partition("=")
    if not _VARIABLE.fullmatch(name):
        raise argparse.ArgumentTypeError(f"expected NAME or NAME=VALUE, got {name!r}")
    if not has_value and name not in os.environ:
        raise argparse.ArgumentTypeError(f"{name} is not set here. Export it, or write {name}=VALUE.")
    return name, value if has_value else os.environ[name]


def _command(text: str) -> tuple[str, ...]:
    try:
        program, *arguments = shlex.split(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a command such as 'ssh -i key', got {text!r}") from None
    return tuple(map(os.path.expanduser, [program, *arguments]))
