"""A damaged packed payload is refused or has its stated size, and takes no more memory than that."""

import tracemalloc

import msgpack
import numpy as np
import pytest
import zstandard

from kvserver.errors import ProtocolError
from kvserver.limits import MESSAGE_BYTES_MAX, MIB
from kvserver.wire.data import Batch, Part
from kvserver.wire.dtypes import to_bytes
from kvserver.wire.framing import decode_batch, encode_batch
from kvserver.wire.packing import Packed, PlaneCoder, as_halves
from tests.core.test_packing import autocast, mean_of
from tests.fuzz.mutations import SEEDS, damaged, mutated, seeded


def plain(*payloads):
    return msgpack.unpackb(encode_batch(Batch(0, 0.0, [Part(0, one) for one in payloads]), lambda _: None))


def received(header):
    return [entry.data for entry in decode_batch(msgpack.packb(header), lambda *_: b"").entries]


def test_a_damaged_payload_is_refused_or_has_the_size_that_it_states():
    coder, narrow = PlaneCoder(), to_bytes(autocast(0, 3000))
    samples = [as_halves(narrow), coder.pack(narrow[1:]), coder.pack(to_bytes(mean_of(3)[:3000]), 3)]
    refused = 0
    for choose, seed in seeded(10 * SEEDS):
        with seed:
            header = plain(choose.choice(samples))
            fields = header[2][0][-1]
            if place := choose.choice([0, 0, 0, 1, 2, 3]):
                fields[place] = mutated(choose, fields[place])
            else:
                fields[0] = damaged(choose, fields[0])
                if choose.random() < 0.7:
                    fields[0] = fields[0].ljust(size := sum(fields[2]) + fields[1] % 4)[:size]
            try:
                assert len(received(header)[0]) == fields[1]
            except ProtocolError:
                refused += 1
    assert SEEDS < refused < 10 * SEEDS


@pytest.mark.parametrize("states_its_size", [True, False])
def test_a_plane_that_would_inflate_beyond_its_slice_is_refused_without_allocating(states_its_size):
    bomb = zstandard.ZstdCompressor(write_content_size=states_its_size).compress(bytes(64 * MIB))
    header = msgpack.packb(plain(Packed(bomb, 40_000, (0, 0, 0, len(bomb)))))
    tracemalloc.start()
    try:
        with pytest.raises(ProtocolError, match="a plane of another size"):
            decode_batch(header, lambda *_: b"")
        assert tracemalloc.get_traced_memory()[1] < MIB
    finally:
        tracemalloc.stop()


def test_a_message_unpacks_to_no_more_than_any_message_may_hold():
    zeros = PlaneCoder().pack(to_bytes(np.zeros(MESSAGE_BYTES_MAX // 2, np.uint8)))
    assert sum(map(len, received(plain(zeros, zeros)))) == MESSAGE_BYTES_MAX
    with pytest.raises(ProtocolError, match="unpacks to over"):
        received(plain(zeros, zeros, zeros))
    header = plain(zeros)
    header[2][0][-1][1] = 2**40
    with pytest.raises(ProtocolError, match="does not fit"):
        received(header)
