"""Run one server, until its job ends or, if it is persistent, until it is stopped."""

import argparse
import dataclasses
import logging
import os
import secrets
import signal
import sys

from kvserver.cli import flags
from kvserver.core.control.job.workers import Elasticity
from kvserver.environment import switch, variable
from kvserver.errors import KVStoreError, Mismatch
from kvserver.features import Feature, conflict
from kvserver.launch.helper_processes import HelperProcesses
from kvserver.launch.processes import READY_PREFIX
from kvserver.launch.shards import shards_asked_for, shards_for_this_machine
from kvserver.limits import (
    HEARTBEAT_TIMEOUT_S,
    HEARTBEAT_TIMEOUT_S_MIN,
    MIB,
    PROCESS_BYTES,
    RESTART_WAIT_S,
    SHARDS_MAX,
    SNAPSHOT_EVERY_S,
    START_WAIT_S,
    TIMEOUT_S,
)
from kvserver.settings import Settings, ShardOf
from kvserver.transport.address import DEFAULT_PORT, LOOPBACK, Address
from kvserver.transport.auth import read_token

logger = logging.getLogger("kvserver")

_COORDINATOR_FLAGS = ("--workers", "--servers", "--replicas", "--restart-wait", "--persistent", "--data-dir")
_NEEDS = {"--data-dir": "--persistent", "--snapshot-every": "--data-dir", "--metrics-host": "--metrics-port"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--workers",
        type=flags.workers,
        metavar="N|MIN:MAX",
        help="coordinate a job of N workers, or an elastic job, which workers can leave and join",
    )
    add(
        "--persistent",
        action="store_true",
        default=None,
        help="coordinate servers that keep their keys, and serve clients and one job after another, until "
        "SIGTERM; without --workers, jobs may have any size",
    )
    add(
        "--data-dir",
        metavar="DIR",
        help="with --persistent: load DIR at the start, and write there all that the store acknowledges",
    )
    add(
        "--snapshot-every",
        type=flags.seconds,
        metavar="S",
        help=f"how often a running job's keys are saved (default: {SNAPSHOT_EVERY_S:g})",
    )
    add(
        "--start-wait",
        type=flags.seconds_or_zero,
        default=START_WAIT_S,
        metavar="S",
        help="how long an elastic job that has MIN workers waits for MAX (default: %(default)g)",
    )
    add(
        "--servers",
        type=flags.servers,
        metavar="N",
        help="servers in the job, this one included (default: 1)",
    )
    flags.add_replicas(parser)
    add(
        "--restart-wait",
        type=flags.seconds,
        metavar="S",
        help="with --replicas 2: how long the job waits for a lost coordinator to be started again "
        f"(default: {RESTART_WAIT_S:g})",
    )
    add(
        "--join",
        type=flags.address(DEFAULT_PORT),
        metavar="HOST:PORT",
        help="join the coordinator at this address, before its job starts or while it runs",
    )
    add(
        "--bind",
        metavar="HOST:PORT",
        help=f"where to listen; port 0 picks a free one (default: {LOOPBACK}:{DEFAULT_PORT}, or with --join "
        "a free port on the interface that leads to the coordinator)",
    )
    flags.add_data_port(parser)
    add(
        "--shards",
        type=flags.whole_number(1, SHARDS_MAX),
        metavar="N",
        help="processes that share this server's work, each with its own data port; with a fixed port they "
        "use consecutive ports (default: KV_SHARDS, or chosen from the cores and the link speed, but 1 with "
        "a fixed port or an updater)",
    )
    flags.add_token_file(parser)
    flags.add_seconds(parser, "--timeout", "how long --join waits for the coordinator to appear", TIMEOUT_S)
    silence = "how long the coordinator may be silent before it counts as lost"
    flags.add_seconds(parser, "--heartbeat-timeout", silence, HEARTBEAT_TIMEOUT_S, HEARTBEAT_TIMEOUT_S_MIN)
    add(
        "--updater",
        default="",
        metavar="MODULE:FUNCTION",
        help="update keys outside any scope by function(key, gradient, weight), which changes weight in "
        "place; give it to every server",
    )
    flags.add_encrypt(parser)
    add(
        "--max-memory",
        type=flags.size,
        metavar="SIZE",
        help="memory limit for all of this server's processes, such as 8G or 512Mi; keys and optimizers that "
        "would exceed it are refused (default: no limit)",
    )
    add(
        "--metrics-port",
        type=flags.port,
        metavar="PORT",
        help="serve Prometheus metrics on this port; 0 picks a free one",
    )
    add(
        "--metrics-host",
        type=flags.host,
        metavar="HOST",
        help=f"the address to serve metrics on; anyone who can reach it can read them (default: {LOOPBACK})",
    )
    # Hidden flags, for servers that a launcher, a worker or another server starts. With --quiet, reporting
    # why a job failed is left to the workers. `Settings` describes most of the others.
    add("--quiet", action="store_true", help=argparse.SUPPRESS)
    add("--outlast-sigterm", action="store_true", help=argparse.SUPPRESS)
    add("--anchored", action="store_true", help=argparse.SUPPRESS)
    add("--shard-of", nargs=4, help=argparse.SUPPRESS)
    add("--parent", type=int, help=argparse.SUPPRESS)
    add("--journal", type=int, help=argparse.SUPPRESS)


def run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    # Slurm's --signal=USR1 reaches every process of a step. It is meant for the workers, which then save and
    # end the job.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    # Imported late, because the server loads all of the core, which the other commands do not need.
    from kvserver.server import Server
    from kvserver.transport.malloc_tuning import keep_freed_memory
    from kvserver.transport.scheduling import wait_for_a_free_core

    _check_flags(parser, args)
    try:
        bind = None if args.bind is None else Address.parse(args.bind, 0 if args.join else DEFAULT_PORT)
    except Mismatch as error:
        parser.error(f"argument --bind: {error}")
    metrics_host = args.metrics_host or LOOPBACK
    workers_min, workers = args.workers or (None, None)
    settings = Settings(
        bind=bind,
        join=args.join,
        workers=workers,
        persistent=bool(args.persistent),
        data_dir=args.data_dir,
        snapshot_every_s=args.snapshot_every or SNAPSHOT_EVERY_S,
        elasticity=Elasticity(workers_min, args.start_wait, args.anchored) if workers_min else None,
        servers=args.servers or 1,
        replicas=args.replicas or 1,
        restart_wait_s=args.restart_wait or RESTART_WAIT_S,
        data_port=args.data_port,
        advertise=args.advertise,
        token=read_token(args.token_file),
        timeout_s=args.timeout,
        heartbeat_timeout_s=args.heartbeat_timeout,
        updater=args.updater,
        encrypt=switch("KV_ENCRYPT") if args.encrypt is None else args.encrypt,
        outlasts_sigterm=args.outlast_sigterm or bool(variable("SLURM_JOB_ID")),
        memory_bytes_max=args.max_memory,
        metrics=None if args.metrics_port is None else Address(metrics_host, args.metrics_port),
        parent=args.parent,
        journal=args.journal,
    )
    settings = dataclasses.replace(settings, bind=_reachable_bind(settings))
    settings = dataclasses.replace(settings, shard_of=_choose_shard(parser, args, settings))
    if args.max_memory and args.max_memory <= (least_bytes := settings.shard_of.shards * PROCESS_BYTES):
        parser.error(
            f"--max-memory must be over {least_bytes // MIB}M, which this server's processes take without "
            f"any keys, and it is {args.max_memory:,} bytes. Write a unit, as in 8G."
        )
    if args.updater:
        # As under `python -m`, modules in the working directory can be named.
        sys.path.append(os.getcwd())
    keep_freed_memory()
    wait_for_a_free_core()
    server = Server(settings)

    def ready() -> None:
        if not args.shard_of:
            helpers.start(server.coordinator, server.data_address)
        print(f"{READY_PREFIX}{server.address}", flush=True)

    try:
        with HelperProcesses(settings) as helpers:
            server.run(ready, helpers.startup_failure, helpers.restart_writer)
    except KVStoreError:
        if args.quiet:
            return 1
        raise
    return 0


def _reachable_bind(settings: Settings) -> Address | None:
    """If the given name leads to loopback here, listen on all interfaces, so that others can connect."""
    named = settings.bind or settings.join
    if not (named and (loopback := named.misleading_loopback())):
        return settings.bind
    if settings.token:
        return Address("0.0.0.0", settings.bind.port if settings.bind else settings.data_port)
    logger.warning(
        "the name %s resolves to the loopback address %s here, so no other machine can connect. To listen on "
        "all interfaces, set KV_TOKEN or pass --token-file.",
        named.host,
        loopback,
    )
    return settings.bind


def _check_flags(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    def is_given(flag: str) -> bool:
        return getattr(args, flag[2:].replace("-", "_")) is not None

    if args.join and (flag := next(filter(is_given, _COORDINATOR_FLAGS), None)):
        parser.error(f"{flag} and the job's other settings belong to the coordinator, not to --join")
    for flag, needed in _NEEDS.items():
        if is_given(flag) and not is_given(needed):
            parser.error(f"{flag} needs {needed}")
    if args.data_dir == "":
        parser.error("--data-dir is empty")
    if args.join and args.bind and args.data_port:
        parser.error("a joining server has one port: give it in --bind or in --data-port")
    if not (args.join or args.workers or args.persistent):
        parser.error("pass --workers N to coordinate a job, --persistent for many, or --join HOST:PORT")
    flags.check_replicas(parser, args.replicas, args.servers)
    has_replicas = (args.replicas or 1) > 1
    if args.restart_wait and not has_replicas:
        parser.error("--restart-wait needs --replicas 2")
    used = {
        Feature.REPLICAS: has_replicas,
        Feature.PERSISTENT: args.persistent,
        Feature.UPDATER: args.updater,
    }
    if reason := conflict(*filter(used.get, used)):
        parser.error(reason)


def _choose_shard(parser: argparse.ArgumentParser, args: argparse.Namespace, settings: Settings) -> ShardOf:
    if args.shard_of:
        group, shard, shards, coordinates = args.shard_of
        return ShardOf(group, int(shard), int(shards), coordinates == "1")
    # Default to one shard with a fixed port, since a firewall may allow only that port, and with an updater,
    # since it may keep state across keys.
    ports = settings.chosen_port, settings.advertise.port if settings.advertise else 0
    shards = (
        args.shards or shards_asked_for() or (1 if any(ports) or args.updater else shards_for_this_machine())
    )
    if max(ports) + shards > 2**16:
        parser.error(f"{shards} shards need as many ports, and there are fewer from {max(ports)} on")
    if shards > 1 and ports[1] and not ports[0]:
        parser.error(
            "shards behind an advertised port need ports of their own to forward to: pass --data-port"
        )
    return ShardOf(secrets.token_hex(8), 0, shards)
