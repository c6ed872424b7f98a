"""What the real launchers run: `python -m tests.connection.rendezvous.worker STORY DIRECTORY`."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

import kvstore
from tests.connection.rendezvous.watch import describe_servers


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)


def look(kv):
    # Large enough to be spread over every server.
    total = kv.pushpull("ranks", np.full(100_000, kv.rank + 1.0))
    seen = {
        "rank": kv.rank,
        "local_rank": kv.local_rank,
        "workers": kv.num_workers,
        "total": sorted(set(total.tolist())),
        "cores": sorted(os.sched_getaffinity(0)),
        "servers": describe_servers(),
    }
    kv.barrier()
    return seen


def plain(_):
    with kvstore.create(timeout=90) as kv:
        return look(kv)


def beside_another_job(directory):
    """Rank 1 comes only when the rank 0 of both jobs is already waiting."""
    if os.environ["PMI_RANK"] == "1":
        while (
            len(list(Path(os.environ["TMPDIR"]).glob("*/*.call"))) < 2 and not (directory / "../go").exists()
        ):
            time.sleep(0.01)
        (directory / "../go").touch()
    with kvstore.create(timeout=90) as kv:
        return {**look(kv), "jobs": kv.all_gather_object(directory.name)}


def with_process_groups(_):
    import torch
    import torch.distributed as dist

    with kvstore.create(timeout=90) as kv:
        seen = look(kv)
        dist.init_process_group("gloo")
        ones = torch.ones(1)
        dist.all_reduce(ones)
    with kvstore.create(timeout=90) as kv:
        share = list(torch.utils.data.DistributedSampler(range(6), shuffle=False))
        seen |= {"gloo": ones.item(), "shares": kv.all_gather_object(share)}
    dist.destroy_process_group()
    return seen


def killed_once(directory):
    with kvstore.create(timeout=90) as kv:
        kv.init("progress", np.zeros(1))
        if not kv.load_checkpoint(directory / "checkpoint", missing_ok=True):
            kv.push("progress", np.ones(1))
            kv.save_checkpoint(directory / "checkpoint", extra="saved")
            if kv.rank == kv.num_workers - 1:
                (directory / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            kv.barrier()
        return {**look(kv), "progress": kv.pull("progress").item()}


def until_told(directory):
    with kvstore.create(timeout=90) as kv:
        (directory / f"started-{kv.rank}").touch()
        wait_for(directory / "go")
        return look(kv)


def outlasting_rank_1(directory):
    with kvstore.create(timeout=90) as kv:
        seen = look(kv)
        if kv.rank == 0:
            wait_for(directory / "1.json")
            # Time for rank 1's process to end, if it were going to.
            time.sleep(2)
            (directory / "waited").touch()
            wait_for(directory / "go")
            assert (kv.pull("ranks") == 3).all()
    return seen


if __name__ == "__main__":
    directory = Path(sys.argv[2])
    seen = globals()[sys.argv[1]](directory)
    (directory / f"{seen['rank']}.json").write_text(json.dumps(seen))
