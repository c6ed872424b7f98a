from typing import NamedTuple

import numpy as np
import pytest
import torch

import kvstore
from kvserver.core.control.coordinator import Coordinator
from kvserver.core.shard.shard import Shard
from kvserver.core.worker.worker import Worker
from kvserver.wire.data import Batch
from kvserver.wire.framing import decode_batch, encode_batch
from tests.state.checkpoint.helpers import Box


class Traffic(NamedTuple):
    """What each party of a job received, in order."""

    coordinator: list
    shard: list
    worker: list


def workload(kv, directory):
    """A little of everything that a worker can send."""
    rows = torch.sparse_coo_tensor([[1, 5]], torch.ones(2, 4), (8, 4), check_invariants=True)
    kv.init(["small", "large"], [np.ones(3, np.float32), np.ones(5000, np.float32)])
    kv.pushpull("large", np.ones(5000, np.float32), op="mean", weight=3)
    kv.pushpull("counts", np.ones(4, np.int64), weight=2)
    kv.broadcast("small", np.ones(3, np.float32), np.empty(3, np.float32))
    kv.all_reduce(np.ones(2, np.complex64))
    kv.all_gather_object("object")
    kv.push("small", None)
    trained = kv.scope("trained")
    trained.set_optimizer("adam", lr=0.1)
    trained.init("half", torch.ones(6, dtype=torch.float16))
    trained.pushpull("half", torch.ones(6, dtype=torch.float16))
    trained.init("table", torch.ones(8, 4), sparse=True)
    trained.pushpull("table", rows.clone())
    trained.row_sparse_pull("table", row_ids=[0, 5])
    packed = kv.scope("packed")
    for compression in ({"type": "1bit"}, {"type": "2bit"}, {"type": "qbit", "bits": 4}):
        packed.set_gradient_compression(compression)
        packed.pushpull("w", np.linspace(-1, 1, 300, dtype=np.float32))
    kv.register_state("box", Box({"step": 3, "weights": torch.ones(2, 2), "mask": np.ones(3, bool)}))
    kv.save_checkpoint(directory, extra={"epoch": (1, 2.0, b"three")})
    kv.load_checkpoint(directory)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("checkpoint")
    with kvstore.create("local") as kv:
        workload(kv, directory)
    return directory


@pytest.fixture(scope="session", params=["synchronous", "asynchronous"])
def traffic(request, tmp_path_factory):
    """Taken from a real job, so that it keeps up with the protocol."""
    traffic = Traffic([], [], [])

    def tap(kind, method, log):
        original = getattr(kind, method)

        def tapped(self, *arguments):
            (message,) = [one for one in arguments if isinstance(one, tuple)]
            log.append(_copy(message) if isinstance(message, Batch) else message)
            return original(self, *arguments)

        patch.setattr(kind, method, tapped)

    def write(worker, replies, original=Worker.write):
        traffic.worker.extend(_copy(reply.batch) for reply in replies)
        original(worker, replies)

    with pytest.MonkeyPatch.context() as patch:
        tap(Coordinator, "receive", traffic.coordinator)
        tap(Shard, "receive", traffic.shard)
        tap(Shard, "receive_control", traffic.shard)
        tap(Worker, "receive_control", traffic.worker)
        patch.setattr(Worker, "write", write)
        with kvstore.create("dist_async" if request.param == "asynchronous" else "dist_sync") as kv:
            workload(kv, tmp_path_factory.mktemp("traffic"))
    return traffic


def _copy(batch):
    payloads = []
    header = encode_batch(batch, lambda payload: payloads.append(bytes(payload)) or len(payloads) - 1)
    return decode_batch(header, lambda place, _: payloads[place])
