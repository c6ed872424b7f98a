"""A request that is repeated after its segment has moved takes each part of its result once."""

import numpy as np

from kvserver.core.worker.operations import Call, Key, Operation
from kvserver.core.worker.replies import OpenRequests, write_results
from kvserver.core.worker.requests import Request
from kvserver.core.worker.transfers import Transfers
from kvserver.wire.codecs import Coding
from kvserver.wire.data import Result
from kvserver.wire.dtypes import to_bytes
from kvserver.wire.keys import Layout, Piece, Spec


def test_a_part_that_both_servers_answer_is_written_and_counted_once():
    piece, out = Piece(0, 0, 12, 0, 12, 0), np.zeros(12, np.float32)
    operation = Operation(Key((), Layout(Spec("w", "float32", (12,)), True, (piece,))), 0, target=out)
    Transfers([]).submit(Call(()), [operation])
    request = Request(0, operation, piece, [])
    request.enable_resending()

    def answer(lo, hi, value):
        result = Result(request.id, lo, hi, 0, 1.0, True, Coding.RAW, to_bytes(np.full(hi - lo, value, "f4")))
        return write_results([result], OpenRequests({request.id: request}))

    assert answer(4, 8, 1) == []
    request.repeat(-1)
    assert request.resend_buffer.asked == (0, 12)
    assert answer(0, 8, 2) == []
    assert answer(8, 12, 2) == [operation]
    assert out.tolist() == [2] * 4 + [1] * 4 + [2] * 4
