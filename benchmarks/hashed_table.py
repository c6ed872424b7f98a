"""How a hashed table's step and memory grow with its rows, and whether `max_rows` keeps the memory flat.

One worker and one server, on loopback. A row has 16 floats, and one of row-wise Adagrad's state. A step looks
up and trains 20,000 of the table's ids, drawn evenly, so that a large table gets little help from the caches.
"""

import argparse
import contextlib
import time
from collections.abc import Iterator

import torch

import kvstore
from benchmarks.__main__ import describe_run, positive
from benchmarks.memory import read_memory
from benchmarks.recommender import HASH
from benchmarks.slow_worker import spread
from kvserver.launch.servers import LocalServers

WIDTH, BATCH_SIZE, FILL_SIZE, STEPS = 16, 20_000, 100_000, 40
ROW_BYTES = 4 * (WIDTH + 1)
SMALL_ROWS, STREAM_ROWS_MAX = 200_000, 500_000


class Trained:
    def __init__(self, kv: kvstore.KVStore, server: int, max_rows: int | None) -> None:
        self.table = kvstore.Embedding(None, WIDTH, kv=kv, max_rows=max_rows)
        self._optimizer = kvstore.TableOptimizer(self.table, "rowwise_adagrad")
        self._server = server
        self._made = 0

    def step_s(self, numbers: torch.Tensor) -> float:
        began = time.perf_counter()
        self.table(numbers * HASH).sum().backward()
        self._optimizer.step()
        self.table.num_rows()  # Until the server has applied it.
        return time.perf_counter() - began

    def add_ids_up_to(self, count: int) -> int:
        """Return the server's resident bytes."""
        for first in range(self._made, count, FILL_SIZE):
            self.step_s(torch.arange(first, min(first + FILL_SIZE, count)))
        self._made = count
        return read_memory(self._server).now_bytes


@contextlib.contextmanager
def trained(max_rows: int | None = None) -> Iterator[Trained]:
    with LocalServers(1, 1) as servers, kvstore.create(address=servers.address, token=servers.token) as kv:
        yield Trained(kv, servers.processes[0].pid, max_rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hashed_table", description=__doc__)
    parser.add_argument("--rows", type=positive, default=20_000_000, help="default: %(default)s")
    rows = max(parser.parse_args().rows, 5 * STREAM_ROWS_MAX)
    torch.set_num_threads(1)
    print(describe_run())
    with trained() as run:
        resident = {}
        for count in (SMALL_ROWS, rows):
            resident[count] = run.add_ids_up_to(count)
            times = [1000 * run.step_s(torch.randint(count, (BATCH_SIZE,))) for _ in range(STEPS)]
            if run.table.num_rows() != count:
                raise RuntimeError(f"expected {count:,} rows, and found {run.table.num_rows():,}")
            print(f"{count:,} rows: {spread(times, 1)} ms a step")
        row_bytes = (resident[rows] - resident[SMALL_ROWS]) / (rows - SMALL_ROWS)
        print(f"a row takes {row_bytes - ROW_BYTES:.1f} bytes beyond its values and state")
    with trained(STREAM_ROWS_MAX) as run:
        for count in (rows // 10, rows // 2, rows):
            print(f"{count:,} ids, max_rows={STREAM_ROWS_MAX:,}: {run.add_ids_up_to(count) / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
