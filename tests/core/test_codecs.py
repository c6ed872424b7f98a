"""The codecs by themselves, against plain versions of their rules."""

import numpy as np
import pytest

from kvserver.core.error_feedback import Encoder
from kvserver.errors import ProtocolError
from kvserver.limits import CHUNK_VALUES
from kvserver.wire.codecs import CODECS, TOP_CODINGS, Coding, Threshold
from kvserver.wire.dtypes import dtype_named
from kvserver.wire.update_rules import Rule, unpack_rule

every_coding = pytest.mark.parametrize("coding", CODECS, ids=lambda coding: coding.name)
SIZES = (1, 2, 3, 5, 9, 1023, 1024, 1025, 4097, 70_003)


def new_encoder(coding, size):
    return Encoder(coding, Threshold(0.5, 0.5), np.zeros(size, np.float32))


def round_trip(coding, values):
    encoder = new_encoder(coding, values.size)
    with np.errstate(all="ignore"):
        return CODECS[coding].decode(bytes(encoder.encode(values)), values.size), encoder.residual


def noise(size):
    return np.random.default_rng(size).standard_normal(size, np.float32)


def blocks(*arrays, size=1024):
    return ([one[lo : lo + size] for one in arrays] for lo in range(0, len(arrays[0]), size))


@every_coding
def test_what_arrives_and_the_residual_add_up_to_the_values(coding):
    for size in SIZES:
        values, encoder, seen = noise(size), new_encoder(coding, size), np.empty(size, np.float32)
        decoded = CODECS[coding].decode(encoder.encode(values, decoded=seen), size)
        assert np.array_equal(values, noise(size))
        assert np.array_equal(decoded, seen)
        assert np.array_equal(encoder.residual, values - decoded)


@every_coding
def test_the_bytes_do_not_depend_on_where_the_values_are_cut(coding):
    values, choose = noise(200_007), np.random.default_rng(0)
    whole = bytes(new_encoder(coding, values.size).encode(values))
    for _ in range(3):
        edges = [0, *sorted(choose.choice(np.arange(1, 49), 20, replace=False) * CHUNK_VALUES)]
        encoder = new_encoder(coding, values.size)
        parts = [
            encoder.encode(part, lo) for lo, part in zip(edges, np.split(values, edges[1:]), strict=True)
        ]
        assert b"".join(parts) == whole


@pytest.mark.parametrize("size", SIZES)
def test_each_quantizer_follows_its_rule(size):
    values = noise(size)
    values[::7] = 0.5
    assert np.array_equal(round_trip(Coding.THRESHOLD, values)[0], np.sign(values) * (abs(values) >= 0.5) / 2)
    for coding, levels in ((Coding.LEVELS_4, 16), (Coding.LEVELS_8, 256)):
        for block, decoded in blocks(values, round_trip(coding, values)[0]):
            assert abs(decoded - block).max() <= np.ptp(block) / (levels - 1) / 2 + 1e-6
    for block, decoded in blocks(values, round_trip(Coding.LEVELS_2, values)[0]):
        assert len(np.unique(decoded)) <= 4
        assert np.square(decoded - block).mean() <= block.var() + 1e-6


@pytest.mark.parametrize("size", [*SIZES, 128, 129, 4096])
def test_one_bit_keeps_the_mean_of_each_side_in_rows_of_different_scales(size):
    values = noise(size) * np.resize(np.repeat(np.float32([1, 0.01, 0, 30, 0.3]), 128), size)
    decoded, _ = round_trip(Coding.SIGN, values)
    for length, rtol in ((128, 0.065), (4096, 1e-5)):
        for block, arrived in blocks(values, decoded, size=length):
            for side in filter(np.any, (block < 0, block >= 0)):
                np.testing.assert_allclose(arrived[side].mean(), block[side].mean(), rtol=rtol)
                assert length > 128 or len(np.unique(arrived[side])) == 1


@pytest.mark.parametrize(("kept", "coding"), TOP_CODINGS.items())
def test_topk_keeps_the_largest_values_of_each_block(kept, coding):
    for size in SIZES:
        for block, decoded in blocks(values := noise(size), round_trip(coding, values)[0], size=4096):
            sent = decoded != 0
            assert sent.sum() == min(block.size, max(32, -(-block.size * kept // 4096)))
            assert abs(block[~sent]).max(initial=0) <= abs(block[sent]).min() * 1.001
            assert abs(decoded - block)[sent].max() <= np.ptp(abs(block[sent])) / 14 + 1e-6
    assert not round_trip(coding, np.zeros(5000, np.float32))[0].any()


def test_topk_refuses_a_place_beyond_its_block():
    with pytest.raises(ProtocolError, match="beyond"):
        CODECS[Coding.TOP_64].decode(bytes(8) + b"\x07\0" * 3, 3)


def test_more_bits_lose_less():
    order = Coding.SIGN, Coding.LEVELS_2, Coding.LEVELS_4, Coding.LEVELS_8, Coding.BF16, Coding.FP16
    errors = np.array([np.linalg.norm(round_trip(coding, noise(50_000))[1]) for coding in order])
    assert (errors[1:] < errors[:-1] / 1.5).all()


@pytest.mark.parametrize(("coding", "dtype"), [(Coding.FP16, "float16"), (Coding.BF16, "bfloat16")])
def test_half_precision_rounds_as_a_cast_does(coding, dtype):
    # Every pattern of the upper 20 bits, so every tie, each with its neighbours.
    upper = np.arange(1 << 20, dtype=np.uint32) << 12
    values = np.concatenate([upper, upper + 1, upper - 1]).view(np.float32)
    with np.errstate(all="ignore"):
        for part in (values[abs(values) < 65520], values[~np.isnan(values)]):
            expected = part.astype(dtype_named(dtype))
            data = np.empty(2 * part.size, np.uint8)
            CODECS[coding].encode_tile(part, Threshold(0, 0), data)
            assert np.array_equal(data, expected.view(np.uint8))
            assert np.array_equal(CODECS[coding].decode(data.data, part.size), expected.astype(np.float32))


@pytest.mark.parametrize("coding", [Coding.SIGN, Coding.LEVELS_2, Coding.LEVELS_4, Coding.LEVELS_8])
def test_a_block_adapts_to_any_scale(coding):
    values = noise(3000)
    for scale in (np.float32(2.0**-100), np.float32(2.0**100)):
        assert np.array_equal(round_trip(coding, values * scale)[0], round_trip(coding, values)[0] * scale)
    for constant in (0, -3, 2.0**-140):
        assert not round_trip(coding, np.full(1500, constant, np.float32))[1].any()


@every_coding
@pytest.mark.parametrize("bad", [[np.inf], [-np.inf], [np.nan], [np.inf, -np.inf], [3e38, -3e38, 3e38]])
def test_what_is_not_finite_arrives_so_and_never_stays(coding, bad):
    for place in (0, 8200):
        values = noise(8300)
        values[place : place + len(bad)] = bad
        decoded, residual = round_trip(coding, values)
        assert not np.isfinite(decoded[~np.isfinite(values)]).any()
        assert np.isfinite(decoded[4096:8192]).all()
        assert np.isfinite(residual).all()


@every_coding
def test_bytes_of_the_wrong_length_are_refused(coding):
    data = bytes(new_encoder(coding, 100).encode(noise(100)))
    for wrong, count in ((data[:-1], 100), (data + b"\0", 100), (data, 10**12), (b"", 0)):
        with pytest.raises(ProtocolError):
            CODECS[coding].decode(wrong, count)


@pytest.mark.parametrize("compression", [(99, 0.0), (3, -1.0), (3, "1"), (3,), 3])
def test_a_rule_with_a_malformed_compression_is_refused(compression):
    with pytest.raises(ProtocolError):
        unpack_rule(Rule(compression=compression).pack())
