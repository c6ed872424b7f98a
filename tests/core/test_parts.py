"""The small pure pieces, each against a plain model of what it should do."""

import contextlib

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvserver.core.link.flow_control import Link, Stream, drain
from kvserver.core.link.window import Window
from kvserver.core.placement import server_shares
from kvserver.core.ranges import RangeMap
from kvserver.core.shard.rounds.slices import Slices
from kvserver.errors import ProtocolError
from kvserver.limits import ACKNOWLEDGE_S, CHUNK_VALUES, PIECE_BYTES_MIN
from kvserver.wire.control import AskMissing
from kvserver.wire.data import Batch
from kvserver.wire.framing import BANNER, decode_batch, decode_control
from kvserver.wire.keys import Spec
from tests.core.coordinators import new_placer

seeded = settings(derandomize=True, deadline=None, database=None)


@seeded
@given(st.lists(st.tuples(st.integers(0, 29), st.integers(1, 30), st.integers(0, 2))))
def test_a_range_map_agrees_with_a_list_and_keeps_no_needless_edge(writes):
    ranges, plain = RangeMap(30, 0), [0] * 30
    for lo, length, state in writes:
        hi = min(30, lo + length)
        span = ranges.split(lo, hi)
        ranges.states[span.start : span.stop] = [state] * len(span)
        ranges.join(span)
        plain[lo:hi] = [state] * (hi - lo)

    edges = [0, *(place for place in range(1, 30) if plain[place] != plain[place - 1]), 30]
    assert (ranges.edges, ranges.states) == (edges, [plain[edge] for edge in edges[:-1]])


@seeded
@given(st.lists(st.integers(0, 5000) | st.integers(0, 3_000_000), min_size=1), st.integers(1, 7))
def test_keys_are_covered_once_on_the_grid_and_balanced(sizes, servers):
    (placer, place), taken = new_placer([[shard] for shard in range(servers)]), {}
    for name, size in enumerate(sizes):
        offset = 0
        for piece in place(Spec(name, "float32", (size,))):
            assert piece.offset == offset
            assert offset % CHUNK_VALUES == 0
            assert taken.get(piece.segment, 0) == piece.lo < piece.hi <= piece.segment_size
            taken[piece.segment], offset = piece.hi, offset + piece.hi - piece.lo
        assert offset == max(size, 1)
    assert max(placer.loads_bytes) - min(placer.loads_bytes) <= 4 * PIECE_BYTES_MIN


@pytest.mark.parametrize(("n", "k"), [(3, 1), (4, 1), (4, 2), (4, 4), (8, 3)])
def test_dedicated_servers_get_the_share_that_evens_out_the_links(n, k):
    hosts = [f"worker {number}" for number in range(n)]
    shares = server_shares(hosts, hosts + [f"spare {number}" for number in range(k)])
    assert sum(shares) == pytest.approx(1)
    assert sum(shares[n:]) == pytest.approx(2 * k * (n - 1) / (n * n + k * n - 2 * k))


class Counted(Stream):
    def __init__(self, id, priority, count):
        super().__init__(id, priority)
        self.count = count

    def pending(self):
        return self.count > 0

    def take(self, slice_bytes, entries):
        self.count -= 1
        entries.append(AskMissing(self.id))
        return slice_bytes if self.id == 0 else 10


def sent_ids(link):
    return [entry.id for _, batch in drain({0: link}, 0.0) for entry in batch.entries]


def test_a_link_stops_at_its_window_and_then_sends_the_most_urgent_first():
    link = Link(Window())
    link.enqueue(Counted(0, priority=0, count=100))
    under_way = len(sent_ids(link))
    assert 0 < under_way < 10
    for id, priority in [(1, -1), (3, 5), (2, 5)]:
        link.enqueue(Counted(id, priority, count=1))
    assert sent_ids(link) == []

    link.receive(Batch(under_way, 0.0, []), 0.001)

    assert sent_ids(link)[:3] == [2, 3, 0]


def test_a_link_refuses_credit_for_what_it_never_sent():
    with pytest.raises(ProtocolError, match="1 batches acknowledged, with 0 under way"):
        Link(Window()).receive(Batch(1, 0.0, []), 0.0)


def settle(window, rate, base_s, now_s):
    """Keep a window full on a link of `rate` bytes a second. Return the time and the last round trip."""
    for _ in range(300):
        trip_s = max(base_s, window.size_bytes / rate)
        window.was_full = True
        window.acknowledged(now_s, now_s + trip_s, trip_s - base_s)
        now_s += trip_s
    return now_s, trip_s


@pytest.mark.parametrize("base_s", [0.0002, 0.01, 0.1])
def test_a_window_fills_the_link_with_a_short_queue_as_the_rate_changes(base_s):
    window, now_s = Window(), base_s
    for mbit in (1000, 50, 500):
        rate = mbit * 1e6 / 8
        now_s, trip_s = settle(window, rate, base_s, now_s)
        assert window.size_bytes >= rate * base_s
        assert trip_s < 1.3 * base_s + 0.05


plain = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-5, 30)
    | st.floats()
    | st.text(max_size=3)
    | st.binary(max_size=3),
    lambda inner: st.lists(inner, max_size=4),
    max_leaves=5,
)


@seeded
@given(st.integers(0, 25), st.lists(plain, max_size=12), st.binary(max_size=40))
def test_a_malformed_message_raises_a_protocol_error_and_nothing_else(tag, fields, noise):
    for body in (msgpack.packb([tag, *fields]), noise):
        with contextlib.suppress(ProtocolError):
            assert isinstance(decode_control(BANNER + b"\n" + body), tuple)
    for header in (msgpack.packb([0, 0.0, [[tag, *fields]]]), msgpack.packb(fields), noise):
        with contextlib.suppress(ProtocolError):
            assert isinstance(decode_batch(header, lambda place, _: [b""][place]), Batch)


def test_an_acknowledgement_waits_for_a_batch_to_take_it_along_but_not_for_long():
    link, patient = Link(Window()), Batch(0, 0.0, [AskMissing(0)], patient=True)

    def acknowledged(now_s):
        return [batch.acknowledged for _, batch in drain({0: link}, now_s)]

    link.receive(patient, 0.0)
    assert (acknowledged(ACKNOWLEDGE_S / 2), acknowledged(ACKNOWLEDGE_S)) == ([], [1])
    link.receive(patient, 1.0)
    link.notify(AskMissing(1))
    assert (acknowledged(1.0), acknowledged(2.0)) == ([2], [])
    link.receive(patient._replace(patient=False), 2.0)
    assert acknowledged(2.0) == [3]
    for _ in range(4):
        assert acknowledged(3.0) == []
        link.receive(patient, 3.0)
    assert acknowledged(3.0) == [7]


@seeded
@given(st.lists(st.tuples(st.integers(0, 29), st.integers(1, 30), st.integers(0, 2), st.booleans())))
def test_a_table_of_slices_agrees_with_a_list_and_finds_a_slice_again_as_it_is(writes):
    slices, plain = Slices(30), [0] * 30
    for lo, length, ranks, merges in writes:
        hi = min(30, lo + length)
        for one in slices.cut(lo, hi, merges=merges):
            one.ranks = ranks
        plain[lo:hi] = [ranks] * (hi - lo)
        assert [one.ranks for one in slices for _ in range(one.lo, one.hi)] == plain
        (whole,) = slices.cut(lo, hi, merges=True)
        assert slices.cut(lo, hi) == slices.within(lo, hi) == [whole]
