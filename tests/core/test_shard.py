"""A shard and a worker's transfers, each fed entries by hand."""

import numpy as np
import pytest

from kvserver.core.shard.shard import Shard
from kvserver.core.worker.operations import Call, Key, Operation
from kvserver.core.worker.replies import Reply
from kvserver.core.worker.transfers import Transfers
from kvserver.limits import BORROW_S, RING_BYTES_MIN
from kvserver.wire.codecs import Coding
from kvserver.wire.control import AskMissing, Missing, Serve, Start
from kvserver.wire.data import AskCatchUp, Batch, Op, Open, Push, Rejected
from kvserver.wire.dtypes import to_bytes
from kvserver.wire.keys import Layout, Piece, Spec
from kvserver.wire.replicas import Route
from kvserver.wire.update_rules import UPDATER, Rule

SIZE = 1_000_000


class Recorder(list):
    def update(self, scope, spec, weights, gradient):
        self.append(spec.name)


def new_shard(workers, near=(), updates=None, ring_bytes=0):
    shard = Shard(updates)
    shard.receive_control(Serve(0, workers, near, False, False, None, ring_bytes=ring_bytes))
    for rank in range(workers):
        send(shard, rank, *(Open(0, name, SIZE, (), Spec(name, "float32", (SIZE,)), 0) for name in range(3)))
    return shard


def push(segment, priority=0, hi=8192, rule=b""):
    data = to_bytes(np.ones(hi, "f4"))
    return Push(segment, segment, 0, hi, 1, 0, priority, Op.SUM, rule, 1, 1, False, (), Coding.RAW, data)


def send(shard, rank, *entries):
    shard.receive(rank, Batch(0, 0.0, list(entries)), 0.0)


def answers(shard):
    return [(rank, entry) for rank, batch in shard.drain(0.0) for entry in batch.entries]


def lend(shard, rank, values, now_s, segment=0):
    """Push from shared memory, and return what each worker has had acknowledged."""
    entry = push(segment)._replace(data=to_bytes(values))
    shard.receive(rank, Batch(0, 0.0, [entry]), now_s)
    return {rank: batch.acknowledged for rank, batch in shard.drain(now_s)}


def neighbourly_shard():
    shard = new_shard(2, near=(0, 1), ring_bytes=RING_BYTES_MIN)
    shard.drain(0.0)
    return shard, np.full(8192, 1, "f4"), np.full(8192, 2, "f4")


def test_slices_in_shared_memory_are_summed_where_they_lie():
    shard, first, second = neighbourly_shard()
    assert lend(shard, 0, first, 0.0) == {}
    first += 10  # Only a sum that reads this memory can see it.
    assert lend(shard, 1, second, BORROW_S / 2) == {0: 2, 1: 2}
    assert set(shard.segments[0].contents.stored[:8192]) == {13}
    assert (set(first), set(second)) == ({11}, {2})


def test_a_slice_that_waits_in_vain_is_copied_and_the_next_does_not_wait():
    shard, first, second = neighbourly_shard()
    lend(shard, 0, first, 0.0)
    assert [(rank, batch.acknowledged) for rank, batch in shard.drain(BORROW_S)] == [(0, 2)]
    assert lend(shard, 0, first, BORROW_S, segment=1) == {0: 3}
    first[:] = np.nan
    for segment in (0, 1):
        lend(shard, 1, second, 1.0, segment)
        assert set(shard.segments[segment].contents.stored[:8192]) == {3}
    assert not shard.borrowed


def test_work_that_has_come_in_together_is_done_most_urgent_first():
    order = Recorder()
    shard = new_shard(1, updates=order)
    for segment, priority in enumerate([-1, 3, 0]):
        send(shard, 0, push(segment, priority, hi=10, rule=Rule(UPDATER).pack()))

    shard.drain(0.0)

    assert order == [1, 2, 0]


@pytest.mark.parametrize(
    "change", [{"round": 3}, {"lo": -1}, {"hi": SIZE + 1}, {"data": b"short"}, {"weight": -1}, {"segment": 9}]
)
def test_a_refused_push_leaves_the_round_as_it_was(change):
    shard = new_shard(2)
    send(shard, 0, push(0))
    send(shard, 1, push(0)._replace(**change))
    ((rank, rejection),) = answers(shard)
    assert (rank, type(rejection), rejection.kind) == (1, Rejected, "ProtocolError")

    send(shard, 1, push(0))

    assert answers(shard) == []
    assert set(shard.segments[0].contents.stored[:8192]) == {2}


@pytest.mark.parametrize(("near", "told"), [((), [(2, AskCatchUp(0, 1, 8192))]), ((1,), [])])
def test_a_dedicated_server_tells_those_behind_where_a_worker_was_interrupted(near, told):
    shard = new_shard(3, near)
    send(shard, 0, push(0))
    send(shard, 1, push(0))
    assert answers(shard) == []

    send(shard, 0, push(1, priority=1))

    assert answers(shard) == []  # It is not worth a message of its own.
    for rank in range(3):
        send(shard, rank, AskMissing(9))
    assert [answer for answer in answers(shard) if answer[1] != Missing(9, ())] == told


@pytest.mark.parametrize(("hi", "first"), [(8192, 0), (SIZE // 2, 1)])
def test_a_worker_closes_a_small_gap_before_what_is_urgent_but_not_a_large_one(hi, first):
    transfers = Transfers([])
    transfers.connect(Start(0, 0, 2, (Route("", "", b"", False, ""),), (), False))
    keys = [
        Key((), Layout(Spec(n, "float32", (SIZE,)), True, (Piece(0, n, SIZE, 0, SIZE, 0),))) for n in (0, 1)
    ]
    transfers.record_replies([Reply(0, Batch(0, 0.0, [AskCatchUp(0, 1, hi)]), 0.0)])

    transfers.submit(
        Call(()), [Operation(key, key.spec.name, Op.SUM, source=np.ones(SIZE, "f4")) for key in keys]
    )

    pushes = [
        entry for _, batch in transfers.schedule(0.0) for entry in batch.entries if isinstance(entry, Push)
    ]
    assert pushes[0][1:4] == (first, 0, 16384)
    assert {entry.segment for entry in pushes[1:]} == {1}


@pytest.mark.parametrize("servers", [(0, 1), (1, 0)])
def test_a_keys_first_piece_goes_first_whichever_server_has_it(servers):
    transfers = Transfers([])
    transfers.connect(
        Start(0, 0, 2, tuple(Route("", "", False, "", number=one) for one in (0, 1)), (), False)
    )
    pieces = tuple(Piece(server, server, SIZE, 0, SIZE, at * SIZE) for at, server in enumerate(servers))
    key = Key((), Layout(Spec("w", "float32", (2 * SIZE,)), True, pieces))

    transfers.submit(Call(()), [Operation(key, 0, Op.SUM, source=np.ones(2 * SIZE, "f4"))])

    assert tuple(server for server, _ in transfers.schedule(0.0))[:4] == servers * 2
