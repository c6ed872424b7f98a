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
    ("uses_network", "expected"),
    [(True, [["bias"], ["weight"], ["norm"]]), (False, [["bias", "norm"], ["weight"]])],
)
def test_a_small_key_overtakes_a_more_urgent_large_one_only_within_a_host(uses_network, expected):
    def pull(name, priority, segment, lo, hi):
        layout = Layout(Spec(name, "float32", (hi - lo,)), True, (Piece(0, segment, 10**6, lo, hi, 0),))
        return Operation(Key((), layout), priority, target=np.zeros(hi - lo, np.float32))

    operations = [
        pull("bias", 3, 0, 0, 8),
        pull("weight", 2, 1, 0, 2 * CHUNK_VALUES),
        pull("norm", 1, 0, 8, 16),
    ]
    Transfers([]).submit(Call(()), operations)
    requests = plan(operations, itertools.count(), [], uses_network)
    assert [[one.key.spec.name for one in request.operations] for request in requests] == expected
