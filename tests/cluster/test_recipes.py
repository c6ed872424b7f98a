"""The recipes of docs/clusters.md: Slurm's under a real Slurm, and what the others ask for."""

import configparser
import json
import re
import shutil
import subprocess

import pytest
import yaml

from tests.cluster.lab import SEARCH_PATH, needs_lab
from tests.jobs import eventually, finish
from tests.test_docs import ROOT, blocks

RECIPES = blocks(ROOT / "docs/clusters.md")
SLURM_SCRIPTS = [block.text for block in RECIPES if "#SBATCH" in block.text]
SLURM_CONF = """
ClusterName=lab
SlurmctldHost=host0
SlurmUser=root
AuthType=auth/none
CredType=cred/none
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=bf_interval=1
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=host[1-2] CPUs=8
NodeName=host[3-4] CPUs=32 Gres=gpu:4
PartitionName=cpu Nodes=host[1-2]
PartitionName=gpu Nodes=host[3-4]
"""
TRAIN = """
import json, os, socket, time, numpy, kvstore
with kvstore.create() as kv:
    timer = kvstore.StopTimer(kv, on_sigterm=True)
    given = map(os.environ.get, ["CUDA_VISIBLE_DEVICES", "SLURM_CPUS_PER_TASK"])
    everyone = kv.all_gather_object([socket.gethostname(), kv.local_rank, *given])
    open("training", "w")
    while not timer.should_stop():
        total = kv.pushpull("sum", numpy.ones(200_000)).mean()
        time.sleep(0.1)
    kv.save_checkpoint("checkpoint")
    if kv.is_main:
        json.dump([everyone, total], open("saved.json", "w"))
"""


@pytest.mark.slow
@needs_lab
@pytest.mark.skipif(
    not shutil.which("slurmctld", path=SEARCH_PATH), reason="needs slurmctld, slurmd and sbatch"
)
@pytest.mark.parametrize("script", SLURM_SCRIPTS, ids=["embedded", "dedicated"])
def test_a_slurm_script_gets_its_gpus_trains_and_saves_on_slurms_signal(make_lab, script):
    lab = make_lab(4, ssh=False)
    folder = lab.folder
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder))
    (folder / "gres.conf").write_text("NodeName=host[3-4] Name=gpu File=/dev/tty[0-3]\n")
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "job.sh").write_text(script)
    (folder / "train.py").write_text(TRAIN)
    lab.env["SLURM_CONF"] = str(folder / "slurm.conf")
    lab.laptop.popen(["slurmctld", "-D"], env=lab.env, stderr=subprocess.DEVNULL)
    for host in lab.hosts.values():
        host.shell("mount -t tmpfs tmpfs /sys/fs/cgroup")  # The machine's own are not ours to touch.
        host.popen(["slurmd", "-D"], env=lab.env, stderr=subprocess.DEVNULL)
    eventually(
        lambda: finish(lab.start("sinfo", "-h", "-o", "%D %t")).stdout == "4 idle\n", "the nodes are up"
    )

    job = lab.start("sbatch", "--wait", "--output=job.log", "job.sh")
    eventually(lambda: (folder / "training").exists() or job.poll() is not None, "the job trains")
    # As --signal does, this reaches all steps and not the script.
    finish(lab.start("scancel", "--signal=USR1", "--user=root"))
    result = finish(job)

    assert result.returncode == 0, result.stderr + (folder / "job.log").read_text()
    workers = [[host, local_rank, "0,1,2,3", "8"] for host in ("host3", "host4") for local_rank in range(4)]
    assert json.loads((folder / "saved.json").read_text()) == [workers, 8]
    assert not [one for one in lab.processes() if one.name().startswith(("python", "kvserver"))]


def test_the_slurm_scripts_ask_for_gpus_and_give_each_srun_its_cpus():
    assert len(SLURM_SCRIPTS) == 2
    for script in SLURM_SCRIPTS:
        assert "--gpus-per-node" in script
        # Since Slurm 22.05, srun may not inherit this from sbatch.
        assert all("--cpus-per-task" in line for line in re.findall("^srun.*", script, re.MULTILINE))


def test_every_pod_asks_for_cpus_and_time_to_stop_and_the_workers_for_a_gpu():
    (manifest,) = (block.text for block in RECIPES if block.language == "yaml")
    pods = {
        one["kind"]: one["spec"]["template"]["spec"]
        for one in yaml.safe_load_all(manifest)
        if "template" in one["spec"]
    }
    assert pods.keys() == {"StatefulSet", "Deployment", "Job"}
    for kind, pod in pods.items():
        (container,) = pod["containers"]
        assert container["resources"]["requests"]["cpu"] > 1
        assert pod["terminationGracePeriodSeconds"] > 30
        assert ("nvidia.com/gpu" in container["resources"].get("limits", {})) == (kind == "Job")


def test_the_systemd_unit_does_not_run_as_root():
    unit = configparser.ConfigParser(interpolation=None)
    unit.read_string(next(block.text for block in RECIPES if block.language == "ini"))
    assert unit["Service"]["User"] != "root"
