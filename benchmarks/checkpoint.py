"""Time and memory for saving and loading a large table with Adagrad's state.

kvserver launch --workers 2 --servers 2 -- python -m benchmarks.checkpoint DIR [--gigabytes 4]
"""

import argparse
import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

import torch

import kvstore
from benchmarks.memory import read_memory

WIDTH = 128
ROWS_A_STEP = 4096


@contextlib.contextmanager
def timed(kv: kvstore.KVStore, what: str) -> Iterator[None]:
    kv.barrier()
    began_s = time.monotonic()
    yield
    took_s = time.monotonic() - began_s
    peaks = kv.all_gather_object(read_memory(os.getpid()).peak_bytes)
    if kv.is_main:
        shown = ", ".join(f"{peak / 1e6:.0f}" for peak in peaks)
        print(f"{what}: {took_s:.1f} s; peak memory of the workers so far: {shown} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path, help="for the checkpoint, of twice the table's size")
    parser.add_argument("--gigabytes", type=float, default=4, help="the table's size (default: 4)")
    arguments = parser.parse_args()
    rows = int(arguments.gigabytes * 1e9 / 4 / WIDTH)

    with kvstore.create() as kv:
        ids = torch.randint(rows, (ROWS_A_STEP,), generator=torch.Generator().manual_seed(kv.rank))

        def step() -> torch.Tensor:
            kv.push("table", kv.row_sparse_pull("table", row_ids=ids))
            values: torch.Tensor = kv.row_sparse_pull("table", row_ids=ids).values()
            return values

        with timed(kv, "init and one step"):
            kv.init_table("table", (rows, WIDTH))
            kv.set_optimizer("adagrad", lr=0.1)
            step()
        with timed(kv, "save"):
            kv.save_checkpoint(arguments.directory)
        expected = step()
        with timed(kv, "load"):
            kv.load_checkpoint(arguments.directory)
        if not torch.equal(step(), expected):
            raise SystemExit("the step after the load differs from the step after the save")


if __name__ == "__main__":
    main()
