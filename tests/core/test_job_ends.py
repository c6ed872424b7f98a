"""The end of a job on replicated segments: real shards and transfers, with the coordinator's part by hand."""

import random
from collections import defaultdict, deque

import numpy as np
import pytest

from kvserver.core.shard.shard import Shard
from kvserver.core.worker.operations import Call, Key, Operation, Payloads
from kvserver.core.worker.replies import Reply
from kvserver.core.worker.transfers import Transfers
from kvserver.limits import FIRST_SHARD, HASH_BUCKETS
from kvserver.updates import TorchUpdates
from kvserver.wire.control import ClosedRange, ClosedRounds, EndJob, Serve, Start
from kvserver.wire.data import Op, Want
from kvserver.wire.dtypes import to_bytes
from kvserver.wire.keys import ANY_ROWS, Layout, Piece, Spec
from kvserver.wire.replicas import Placement, Replica, ReplicaComplete, ReplicaSet, Route
from kvserver.wire.tables import Hashing, pack_rows, unpack_rows
from kvserver.wire.update_rules import Rule, checked_settings
from tests.core.simulator import _through_the_wire

WIDTH = 1000
SPECS = {
    "dense": Spec("w", "float32", (40, WIDTH)),
    "table": Spec("w", "float32", (40, WIDTH), True),
    "hashed": Spec("w", "float32", (ANY_ROWS, WIDTH), True),
}
RULE = Rule("sgd", checked_settings("sgd", {"lr": 1.0, "momentum": 0.5})).pack()
IDS = np.arange(8)


class Store:
    """Three shards and one segment, whose primary is shard 0."""

    def __init__(self, seed, kind, replicas):
        self.random, self.spec = random.Random(seed), SPECS[kind]
        self.shards = {number: Shard(TorchUpdates()) for number in range(3)}
        self.queues, self.reports, self.workers, self.job = defaultdict(deque), [], [], 0
        self.replica_set = ReplicaSet(0, 0, 0, tuple(Replica(shard, shard, True) for shard in replicas))
        self.serve(0)
        self.place(self.replica_set)

    def routes(self):
        return tuple(Route("", "", False, "", number=number) for number in self.shards)

    def tell(self, message):
        """Batches travel while one shard after another gets it."""
        for number in self.random.sample(list(self.shards), len(self.shards)):
            self.shards[number].receive_control(message(number) if callable(message) else message)
            self.run(self.random.randint(0, 3))

    def serve(self, workers, undo=()):
        self.job += 1
        serve = Serve(0, workers, (), False, False, None, job=self.job, persistent=True, replicated=True)
        self.tell(lambda number: serve._replace(number=number, undo=undo))
        self.workers = [Transfers([]) for _ in range(workers)]
        size = HASH_BUCKETS if self.spec.hashed else 40 * WIDTH
        self.keys = [Key((), Layout(self.spec, True, (Piece(0, 0, size, 0, size, 0),))) for _ in self.workers]
        for rank, worker in enumerate(self.workers):
            worker.connect(Start(rank, 0, workers, self.routes(), (), False, resends=True))
            worker.place(Placement((self.replica_set,)))

    def place(self, home):
        self.replica_set = home
        self.tell(placement := Placement((home,), routes=self.routes()))
        for worker in self.workers:
            worker.place(placement)

    def lose_primary(self):
        del self.shards[self.replica_set.primary]
        self.place(ReplicaSet(0, self.replica_set.replicas[0].shard, self.replica_set.term + 1))

    def add_replica(self, shard):
        self.place(self.replica_set._replace(replicas=(Replica(shard, 10 + shard, False),)))

    def await_replica(self):
        self.run()
        (copy,) = self.replica_set.replicas
        assert copy.complete or ReplicaComplete(0, copy.serial) in self.reports
        self.place(self.replica_set._replace(replicas=(copy._replace(complete=True),)))

    def end_job(self, serial):
        self.workers = []
        self.tell(EndJob(serial))

    def closed_rounds(self, serial):
        while len(
            answers := [r for r in self.reports if type(r) is ClosedRounds and r.serial == serial]
        ) < len(self.shards):
            assert self.run(1), "the shards never answer"
        return {part.round for answer in answers for part in answer.ranges}

    def run(self, steps=10_000):
        """Return whether anything has happened."""
        reports = len(self.reports)
        for step in range(steps):
            for rank, worker in enumerate(self.workers):
                batches = worker.schedule(1e9)
                worker.load()
                self.post(rank, "up", batches)
            for number, shard in self.shards.items():
                self.post(number, "down", shard.drain(1e9))
                self.post(FIRST_SHARD + number, "up", shard.drain_to_primaries(1e9))
                self.reports += shard.drain_control()
            if not (busy := [ends for ends, queue in self.queues.items() if queue]):
                return step > 0 or len(self.reports) > reports
            ends = self.random.choice(busy)
            self.deliver(*ends, self.queues[ends].popleft())
        return True

    def post(self, source, way, batches):
        for target, batch in batches:
            self.queues[source, way, target].append(_through_the_wire(batch))

    def deliver(self, source, way, target, batch):
        number, sender = (target, source) if way == "up" else (source, target)
        if (shard := self.shards.get(number)) is None:
            return
        if sender < FIRST_SHARD and sender >= len(self.workers):
            return
        if way == "up":
            shard.receive(sender, batch, 0.0)
        elif sender < FIRST_SHARD:
            self.workers[sender].write(replies := [Reply(number, batch, 0.0)])
            self.workers[sender].record_replies(replies)
        elif sender - FIRST_SHARD in self.shards:
            self.shards[sender - FIRST_SHARD].receive_changes(number, batch, 0.0)

    def init(self):
        key, seed = self.keys[0], {self.keys[0].pieces[0]: Hashing(0, 0.0).pack()}
        first = Operation(key, 0, Op.BROADCAST, source=np.zeros(key.size, "f4"))
        first = Operation(key, 0, Op.SEED, payloads=Payloads(pushes=seed)) if self.spec.hashed else first
        self.workers[0].submit(Call(()), [first], advance_round=False)
        self.run()

    def push(self, rows):
        """A gradient of ones for the first `rows` rows."""
        gradient = (np.arange(40) < rows).repeat(WIDTH).astype("f4")
        counts = np.ones(rows, np.uint8) if self.spec.hashed else None
        for worker, key in zip(self.workers, self.keys, strict=True):
            operation = Operation(key, 0, Op.MEAN, source=gradient, rule=RULE)
            if self.spec.sparse:
                pushes = {key.pieces[0]: pack_rows(IDS[:rows], gradient[: rows * WIDTH], counts)}
                operation = Operation(key, 0, Op.MEAN, payloads=Payloads(pushes=pushes), rule=RULE)
            worker.submit(Call(()), [operation])

    def read(self):
        key, values = self.keys[-1], np.full(40 * WIDTH, np.nan, "f4")
        payloads = Payloads(Want.ROWS, ids={key.pieces[0]: to_bytes(IDS)}) if self.spec.sparse else None
        operation = Operation(key, 0, target=None if payloads else values, payloads=payloads)
        self.workers[-1].submit(Call(()), [operation])
        self.run()
        if payloads:
            values = unpack_rows(payloads.answers[key.pieces[0]], values.dtype, WIDTH, None)[1]
        rows = values.reshape(-1, WIDTH)[: IDS.size]
        assert (rows == rows[:, :1]).all(), "a mix of rounds"
        return rows[:, 0].tolist()


@pytest.mark.parametrize("kind", SPECS)
@pytest.mark.parametrize("lost", ["during the job", "during the clean-up", "between jobs", "in the next job"])
@pytest.mark.parametrize(
    "filled", ["from the start", "in the first round", "in the round that is undone", "after the job"]
)
@pytest.mark.parametrize("seed", range(3))
def test_a_promoted_replica_has_undone_the_last_round_and_serves_a_job_of_another_size(
    seed, filled, lost, kind
):
    store = Store(seed, kind, [1] if filled == "from the start" else [])

    if filled == "after the job" and lost.startswith("during"):
        lost = "between jobs"  # No replica is begun until the round has been undone.

    def at(moment):
        if filled == moment:
            store.add_replica(1)
        if lost == moment:
            store.await_replica()
            store.lose_primary()
            store.add_replica(2)

    store.serve(2)
    store.init()
    store.push(rows=4)
    at("in the first round")
    store.run()
    store.push(rows=6)
    store.run(store.random.choice([2, 8, 10_000]))
    at("in the round that is undone")
    at("during the job")
    store.end_job(1)
    at("after the job")
    at("during the clean-up")
    store.end_job(2)
    assert {1, 2} >= store.closed_rounds(2) > set()
    store.queues = defaultdict(
        deque, {e: q for e, q in store.queues.items() if max(e[0], e[2]) >= FIRST_SHARD}
    )
    store.serve(0, undo=(ClosedRange(0, 0, 1, 1),))
    at("between jobs")
    store.serve(3)
    assert store.read() == [-1] * 4 + [0] * 4
    store.push(rows=5)
    at("in the next job")
    assert store.read() == [-2.5] * 4 + [-1] + [0] * 3
    store.await_replica()
    store.lose_primary()
    assert store.read() == [-2.5] * 4 + [-1] + [0] * 3
