"""Gloo's process group, for both all-reduce and DDP."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from benchmarks.workers.task import Task


@contextmanager
def process_group(task: Task) -> Iterator[None]:
    meeting_point = (task.folder / "gloo").as_uri()
    dist.init_process_group("gloo", meeting_point, rank=task.rank, world_size=task.scenario.workers)
    yield
    dist.barrier()
    dist.destroy_process_group()
