"""Find out in under a minute whether a job can start on your machines, and how best to run it.

It compares versions, tries every path that the job would use and measures each link. It names what is wrong,
with the cure, and then exits with status 1. Give it the hosts, or start it in place of your script. With
KV_ADDRESS it joins that job, so servers that are not persistent end with it.

examples:
  kvstore check --hosts a,b --server-hosts c,d
  torchrun --nnodes 2 --nproc-per-node 4 ... -m kvstore check
  srun kvstore check --model-size 1.4G --compute 0.8
"""

import argparse

from kvserver.cli import flags, host_flags
from kvserver.environment import setting
from kvserver.limits import MIB
from kvserver.network.report import CheckReport
from kvserver.network.survey import Survey
from kvstore.cli.check_servers import check_with_servers
from kvstore.store import has_launcher, survey_launched_hosts

# About those of ResNet-50.
_MODEL_BYTES, _COMPUTE_S = 100 * MIB, 1.0
_MEETING_S = 25.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model-size",
        type=flags.size,
        default=_MODEL_BYTES,
        metavar="BYTES",
        help=f"for the advice: the model's gradients in float32 (default: {_MODEL_BYTES // MIB}M)",
    )
    flags.add_seconds(
        parser, "--compute", "for the advice: one worker's forward plus backward time", _COMPUTE_S
    )
    flags.add_seconds(parser, "--timeout", "how long workers wait for one another", _MEETING_S)
    parser.add_argument(
        "--workers",
        type=flags.workers,
        default=(None, None),
        metavar="N|MIN:MAX",
        help="with --hosts: as for `launch`, which may leave some hosts unused",
    )
    host_flags.add_host_flags(parser)


def run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    report = CheckReport()

    def show() -> None:
        print(report.text(args.model_size, args.compute), flush=True)

    def check_embedded(survey: Survey, names: list[str]) -> None:
        report.worker_hosts = len(survey.nodes)
        report.add_survey(survey, survey.nodes, names)
        show()

    if host_flags.names_hosts(args):
        _check_through_ssh(args, report)
        show()
    elif setting("KV_ADDRESS"):
        if check_with_servers(args.timeout, report):
            show()
    elif has_launcher():
        survey_launched_hosts(args.timeout, check_embedded)
    else:
        parser.error("name the machines with --hosts or --hostfile, or start this with your job's launcher")
    return 1 if report.problems else 0


def _check_through_ssh(args: argparse.Namespace, report: CheckReport) -> None:
    job = host_flags.request_for(args, [], args.workers[1])
    with host_flags.ssh_cluster(args, job) as cluster:
        absent = cluster.connect(report.problems.append)
        survey, nodes = cluster.survey(job.port)
        workers, servers = (
            list(dict.fromkeys(nodes[cluster.hosts[name]] for name in names if name not in absent))
            for names in (job.workers, job.server_hosts or job.workers)
        )
        report.worker_hosts, report.dedicated_hosts = len(workers), len(set(servers) - set(workers))
        with survey:
            report.add_survey(survey, servers, [name.rpartition("@")[2] for name in job.host_names])
