"""The forms of packed payloads, and the choice among them."""

import ml_dtypes
import numpy as np
import pytest

from kvserver.core.link.byte_time import ByteTime
from kvserver.errors import Mismatch
from kvserver.limits import KIB, MESSAGE_BYTES_MAX, MIB
from kvserver.transport import packer
from kvserver.transport.packer import Packer
from kvserver.transport.scheduling import CpuContention
from kvserver.wire.codecs import Coding
from kvserver.wire.data import Batch, Packing, Part, Result
from kvserver.wire.dtypes import opened, to_bytes
from kvserver.wire.framing import decode_batch, encode_batch
from kvserver.wire.packing import PlaneCoder, as_halves

SIZE = 65_536
DTYPES = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16, np.complex64, np.int64, np.uint8]
# NaNs with payloads, infinities, −0, subnormals, the largest and the smallest normal number.
ODD_BITS = [0x7FC00001, 0xFFA12345, 0x7F800000, 0xFF800000, 0x80000000, 1, 0x807FFFFF, 0x7F7FFFFF, 0x00800000]
SLOW, FAST = 8 / 200e6, 8 / 10e9


def autocast(seed, size=SIZE):
    values = np.random.default_rng(seed).standard_normal(size, np.float32)
    return values.astype(ml_dtypes.bfloat16).astype(np.float32)


def mean_of(workers):
    return sum(map(autocast, range(workers))) / np.float32(workers)


def share(values, weight=1):
    packed = PlaneCoder().pack(to_bytes(values), weight)
    assert packed.open() == to_bytes(values)
    return len(packed.data) / values.nbytes


@pytest.mark.parametrize("seed", range(300))
def test_no_bit_changes(seed):
    choose = np.random.default_rng(seed)
    size, workers = int(choose.choice([4, 5, 255, 4097, 20_001])), int(choose.choice([1, 2, 3, 7, 4096]))
    with np.errstate(all="ignore"):
        terms = [autocast(seed + one, size) * 2.0 ** choose.integers(-9, 9) for one in range(min(workers, 7))]
        values = sum(terms) * 2.0 ** choose.choice([0, 0, -120, -135, 118])
        values = values.astype(np.float32) / np.float32(workers)
        values[choose.random(size) < choose.choice([0, 0.5, 1])] = 0
        for bits in choose.choice(ODD_BITS, choose.choice([0, 1, 9])):
            values.view(np.uint32)[choose.integers(size)] = bits
        values = values if seed % 2 else values.astype(choose.choice(DTYPES))
    payload = to_bytes(values)[int(choose.choice([0, 0, 1])) * (size > 4) :]
    before = bytes(payload)
    for packed in filter(None, (as_halves(payload), PlaneCoder().pack(payload, workers))):
        into = memoryview(bytearray(b"x" * (len(payload) + 1)))[1:]
        assert packed.open() == packed.open(into) == before == payload


@pytest.mark.parametrize("place", [0, 1, SIZE // 2, SIZE - 1])
@pytest.mark.parametrize("bit", [0, 15])
def test_one_stray_value_keeps_its_low_half(place, bit):
    values = autocast(0)
    assert len(as_halves(to_bytes(values)).data) == values.nbytes / 2
    values.view(np.uint32)[place] |= 1 << bit
    assert as_halves(to_bytes(values)) is None
    assert share(values) < 0.35


def test_what_gradients_pack_into():
    noise = np.random.default_rng(0).standard_normal(SIZE, np.float32)
    assert share(autocast(0)) < 0.35
    assert share(noise.astype(np.float16).astype(np.float32)) < 0.46
    assert share(noise.astype(ml_dtypes.bfloat16)) < 0.7
    assert share(noise) < 0.86
    assert share(np.zeros(SIZE, np.float32)) == 0


@pytest.mark.parametrize("workers", [2, 3, 4, 5, 6, 7, 24])
def test_a_mean_packs_as_well_as_its_sum(workers):
    total = sum(map(autocast, range(workers)))
    assert share(mean_of(workers), workers) < share(total) + 0.01
    assert share(total, workers) == share(total) < 0.62


@pytest.mark.parametrize("bits", [1, 0x7FC00001])
def test_a_receiver_divides_nothing_that_machines_differ_in(bits):
    values = mean_of(3)
    assert PlaneCoder().pack(to_bytes(values), 3).divisor == 3
    values.view(np.uint32)[5] = bits
    assert PlaneCoder().pack(to_bytes(values), 3).divisor == 1


@pytest.fixture
def codings(monkeypatch):
    """Lists what is coded. Each time takes 0.1 ms of CPU time, on an idle machine."""
    calls, real = [], PlaneCoder.pack
    monkeypatch.setattr(PlaneCoder, "pack", lambda *arguments: calls.append(arguments) or real(*arguments))
    monkeypatch.setattr(packer.time, "thread_time", lambda: len(calls) * 1e-4)
    monkeypatch.setattr(CpuContention, "waits", lambda _: 0)
    return calls


def send(sender, arrays, byte_s, peers_wish=Packing.WHERE_IT_PAYS, peers_byte_s=0, readers=1):
    """The share of the arrays' bytes that travels."""
    entries = [Result(0, 0, one.size, 1, 1.0, True, Coding.RAW, to_bytes(one)) for one in arrays]
    batch, frames = sender.pack(Batch(0, 0.0, entries, byte_s=byte_s), peers_wish, peers_byte_s, readers), []
    header = encode_batch(batch, lambda payload: frames.append(payload) or len(frames) - 1)
    arrived = decode_batch(header, lambda place, _: frames[place])
    assert [opened(one.data) for one in arrived.entries] == [one.data for one in entries]
    return 1 - arrived.saved_bytes / sum(one.nbytes for one in arrays)


@pytest.mark.parametrize(
    ("wish", "peers_wish", "byte_s", "peers_byte_s", "expected"),
    [
        ("", Packing.WHERE_IT_PAYS, SLOW, 0, 0.34),
        ("", Packing.WHERE_IT_PAYS, SLOW, SLOW, 0.34),
        ("", Packing.WHERE_IT_PAYS, 0, SLOW, 0.5),
        ("1", Packing.WHERE_IT_PAYS, FAST, FAST, 0.5),
        ("", Packing.WHERE_IT_PAYS, SLOW, FAST / 10, 0.5),
        ("", Packing.OFF, SLOW, SLOW, 1),
        ("0", Packing.ALWAYS, SLOW, SLOW, 1),
        ("", Packing.ALWAYS, FAST, FAST, 0.34),
        (' "Always" ', Packing.WHERE_IT_PAYS, FAST, FAST, 0.34),
    ],
)
def test_the_link_and_both_ends_choose_the_form(
    codings, monkeypatch, wish, peers_wish, byte_s, peers_byte_s, expected
):
    monkeypatch.setenv("KV_PACK", wish)
    assert send(Packer(), [autocast(0)], byte_s, peers_wish, peers_byte_s) == pytest.approx(
        expected, abs=0.01
    )


def test_a_wrong_setting_is_named(monkeypatch):
    monkeypatch.setenv("KV_PACK", "zstd")
    with pytest.raises(Mismatch, match="KV_PACK must be 1, 0 or always, not 'zstd'"):
        Packer()


def test_coding_steps_aside_on_a_crowded_host(codings, monkeypatch):
    monkeypatch.setattr(CpuContention, "waits", lambda _: 50)
    assert send(Packer(), [autocast(0)], SLOW) == 0.5


def test_coding_steps_aside_for_random_bytes_and_returns_for_gradients(codings):
    sender, random = Packer(), np.random.default_rng(0).integers(0, 256, 4 * SIZE, np.uint8)
    assert {send(sender, [random], SLOW) for _ in range(500)} == {1}
    assert len(codings) < 40
    gradient = autocast(0)
    assert max([send(sender, [gradient], SLOW) for _ in range(100)][-20:]) < 0.35


def test_a_result_is_coded_once_for_its_readers_and_again_if_it_changes(codings):
    sender, values = Packer(), mean_of(4)
    for _ in range(3):
        send(sender, [values], SLOW, readers=4)
    assert len(codings) == 1
    values[7] += 1
    for _ in range(4):
        send(sender, [values], SLOW, readers=4)
    assert len(codings) == 2
    assert not sender._shared


def test_results_that_nobody_asks_for_again_take_bounded_memory(codings):
    sender, values = Packer(), autocast(0, MIB // 4)
    for shift in range(20):
        send(sender, [np.roll(values, shift)], SLOW, readers=2)
    assert sum(len(one.payload) for one in sender._shared.values()) == 16 * MIB


def test_a_message_packs_no_more_than_its_receiver_may_unpack(codings):
    zeros = np.zeros(MESSAGE_BYTES_MAX // 8, np.float32)
    assert send(Packer(), [zeros] * 4, SLOW) == 0.5


def test_the_batch_that_is_kept_for_a_new_connection_stays_unpacked(codings):
    batch = Batch(0, 0.0, [Part(0, to_bytes(autocast(0)))], byte_s=SLOW)
    assert Packer().pack(batch, Packing.WHERE_IT_PAYS, 0, 1).saved_bytes
    assert type(batch.entries[0].data) is memoryview


@pytest.mark.parametrize("use", [1, 0.3, 0.02])
@pytest.mark.parametrize("waiting", [1, 8])
def test_a_links_rate_is_found_however_little_it_is_used(use, waiting):
    found, size_bytes = ByteTime(), 256 * KIB
    each_s = size_bytes / 2 * SLOW
    for number in range(200):
        burst, place = divmod(number, waiting)
        assert (number < 16) == (found.seconds == 0)
        found.carried([(burst * waiting * each_s / use, size_bytes)], size_bytes // 2, (place + 1) * each_s)
    assert found.seconds == pytest.approx(SLOW, rel=0.1)


def test_the_time_to_wake_a_thread_does_not_make_a_link_slow():
    found = ByteTime()
    for number in range(200):
        found.carried([(number, 10 * KIB)], 0, 0.0002)
    assert 0 < found.seconds < FAST
