"""Run a whole job, on this machine or through ssh on several: its servers, and a command for each worker.

examples:
  kvserver launch --workers 4 --servers 2 -- python train.py
  kvserver launch --hosts a,b --workers 8 -- python train.py
  kvserver launch --hostfile hosts --server-hosts c,d --detach -- python train.py
"""

import argparse
import os

from kvserver.cli import flags, host_flags
from kvserver.launch.cluster import Cluster
from kvserver.launch.launcher import launch
from kvserver.launch.remote.detached import detach


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--workers",
        type=flags.workers,
        default=(None, None),
        metavar="N|MIN:MAX",
        help="how many workers to start, on all hosts together; MIN:MAX starts MAX workers as an elastic job "
        "(default: one for each slot or host)",
    )
    add(
        "--servers",
        type=flags.servers,
        metavar="N",
        help="how many servers to start (default: one for each host)",
    )
    flags.add_replicas(parser)
    add(
        "--max-restarts",
        type=flags.whole_number(0, 10**9),
        default=0,
        metavar="N",
        help="how many times to restart a failed job, or replace an elastic job's lost worker or, with "
        "replicas, a lost server (default: 0)",
    )
    flags.add_encrypt(parser)
    add("--detach", action="store_true", help="return once the job runs, and say how to watch it and stop it")
    host_flags.add_host_flags(parser)
    add("command", nargs=argparse.REMAINDER, metavar="-- COMMAND ...", help="what each worker runs")


def run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        parser.error("name the workers' command, as in: kvserver launch --workers 2 -- python train.py")
    job = host_flags.request_for(args, command, args.workers[1])._replace(
        servers=args.servers,
        workers_min=args.workers[0],
        replicas=args.replicas or 1,
        max_restarts=args.max_restarts,
    )
    flags.check_replicas(parser, job.replicas, job.servers or len(job.server_hosts or job.workers))
    if args.encrypt is not None:
        # The servers and the workers inherit it.
        os.environ["KV_ENCRYPT"] = str(int(args.encrypt))
    uses_agents = host_flags.names_hosts(args) or args.detach
    if not uses_agents and (args.folder or args.python):
        parser.error("--folder and --python need --hosts")
    with host_flags.ssh_cluster(args, job) if uses_agents else Cluster.local(dict(args.env)) as cluster:
        if not args.detach:
            return launch(job, cluster)
        print(detach(job, cluster))
        return 0
