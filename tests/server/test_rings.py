"""The rings in shared memory, with a server's and its workers' ends in one process."""

import random
import socket

import numpy as np
import pytest

from kvserver.errors import ProtocolError
from kvserver.transport.event_loop import EventLoop
from kvserver.transport.rings import Ring, Rings
from kvserver.transport.shared_memory import SharedMemoryPeer

RING_BYTES = 3000


def connections(workers):
    """The server's end and the worker's, for each worker, and the memory of their common ring."""
    common = np.zeros(RING_BYTES, np.uint8)
    ring, files = Ring(common), np.zeros((workers, 2 * RING_BYTES), np.uint8)
    return [(Rings(file, ring), Rings(file, common)) for file in files], common


@pytest.mark.parametrize("seed", range(20))
def test_a_ring_never_overwrites_what_any_worker_has_yet_to_acknowledge(seed):
    choose, (pairs, _), places = random.Random(seed), connections(3), []
    under_way = {pair: [] for pair in pairs}
    for batch in range(1, 300):
        payload, copies = bytes([batch % 256]) * choose.randint(1, RING_BYTES // 3), {}
        for pair in choose.sample(pairs, choose.randint(1, 3)):
            places.append(place := pair[0].write(payload, batch, copies))
            if place is not None:
                under_way[pair].append((batch, place, payload))
        for (server, worker), unread in under_way.items():
            while unread and choose.random() < 0.35:
                oldest, place, payload = unread.pop(0)
                assert bytes(worker.read(place, len(payload))) == payload
                server.free(oldest)
    assert {place if place is None else place // RING_BYTES for place in places} == {None, 0, 1}


def test_a_payload_for_several_workers_is_copied_once():
    pairs, common = connections(3)
    values, copies = np.ones(500, np.uint8), {}
    assert len({server.write(values.data, 1, copies) for server, _ in pairs}) == 1
    assert common.sum() == 500


def test_a_frozen_worker_holds_up_no_other_and_later_reads_what_it_was_sent():
    ((to_frozen, frozen), (server, worker)), _ = connections(2)
    first = to_frozen.write(bytes([99]) * 1000, 1, {})
    for batch in range(1, 20):
        place = server.write(bytes([batch]) * 1000, batch, {})
        assert bytes(worker.read(place, 1000)) == bytes([batch]) * 1000
        server.free(batch)
    assert bytes(frozen.read(first, 1000)) == bytes([99]) * 1000


@pytest.mark.parametrize("place", [-1, RING_BYTES - 9, 2 * RING_BYTES - 9])
def test_a_payload_outside_a_ring_is_refused(place):
    ((_, worker),), _ = connections(1)
    with pytest.raises(ProtocolError, match="shared memory"):
        worker.read(place, 10)


@pytest.mark.parametrize("who_closes", ["worker", "server"])
def test_a_workers_part_of_the_common_ring_is_freed_only_if_it_has_hung_up(who_closes):
    common = Ring(np.zeros(RING_BYTES, np.uint8))
    ours, theirs = socket.socketpair()
    with EventLoop(lambda: None) as loop, theirs:
        rings = Rings(np.zeros(2 * RING_BYTES, np.uint8), common)
        peer = SharedMemoryPeer(loop, ours, rings)
        rings.write(bytes(RING_BYTES), 1, {})
        if who_closes == "worker":
            theirs.close()
            assert not list(peer.receive())
        peer.close()
    assert (common.write(np.zeros(1, np.uint8)) is not None) == (who_closes == "worker")
