"""Which operations share a request."""

import itertools

import numpy as np
import pytest

from kvserver.core.worker.operations import Call, Key, Operation
from kvserver.core.worker.requests import plan
from kvserver.core.worker.transfers import Transfers
from kvserver.limits import CHUNK_VALUES
from kvserver.wire.keys import Layout, Piece, Spec


@pytest.mark.parametrize(
    ("is_blocking", "is_alone", "expected"),
    [
        (False, True, [["bias"], ["weight"], ["norm"]]),
        (True, False, [["bias"], ["weight"], ["norm"]]),
        (True, True, [["bias", "norm"], ["weight"]]),
    ],
)
def test_a_small_key_overtakes_a_more_urgent_one_only_within_a_blocking_call(is_blocking, is_alone, expected):
    def pull(name, priority, segment, lo, hi):
        layout = Layout(Spec(name, "float32", (hi - lo,)), True, (Piece(0, segment, 10**6, lo, hi, 0),))
        return Operation(Key((), layout), priority, target=np.zeros(hi - lo, np.float32))

    small = [pull("bias", 3, 0, 0, 8), pull("norm", 1, 0, 8, 16)]
    large, call = pull("weight", 2, 1, 0, 2 * CHUNK_VALUES), Call(())
    call.is_blocking = is_blocking
    Transfers([]).submit(call, small)
    Transfers([]).submit(call if is_alone else Call(()), [large])
    requests = plan([*small, large], itertools.count(), [])
    assert [[one.key.spec.name for one in request.operations] for request in requests] == expected
