"""Seeded damage to bytes and to nested data. `make fuzz` sets FUZZ_SEEDS higher."""

import contextlib
import math
import os
import random

import pytest

SEEDS = int(os.environ.get("FUZZ_SEEDS", "200"))

_INTEGERS = (-(2**63), -2, -1, 0, 1, 2, 3, 4, 5, 6, 4095, 4096, 4097, 2**31, 2**62, 2**64 - 1)
_FLOATS = (0.0, -1.0, 0.5, 1e-320, 1e308, math.inf, -math.inf, math.nan)
_TEXTS = ("", "\0", "../x", "\x1b[2J\n", "x" * 5000, "value", "master", "sgd", "adam", "updater", "object")
_DTYPES = ("float16", "float32", "float64", "complex64", "int8", "int64")
_ANYTHING = (None, True, 7, 0.5, "x", (), ((),), (1, 2), {}, {"x": 1})


def seeded(count=SEEDS):
    """Yields a generator for each seed, and a `with` block that names the seed of a failure."""
    for seed in range(count):
        yield random.Random(seed), _named(seed)


@contextlib.contextmanager
def _named(seed):
    try:
        yield
    except Exception as error:
        pytest.fail(f"seed {seed}: {error!r:.2000}")


def damaged(choose, data):
    data = bytearray(data)
    for _ in range(choose.choice((1, 1, 2, 8))):
        # Headers are at the front.
        place = int(len(data) * choose.random() ** 2)
        match choose.randrange(5):
            case 0:
                del data[place:]
            case 1:
                del data[place : place + choose.randint(1, 8)]
            case 2:
                data[place:place] = choose.randbytes(choose.randint(1, 8))
            case 3:
                data[place : place + 1] = choose.randbytes(1)
            case _:
                # In msgpack: an array, a map, bytes or an extension of 4 GiB, or deep nesting.
                huge = bytes([choose.choice(b"\xdd\xdf\xc6\xc9")]) + b"\xff" * 4
                data[place:place] = choose.choice((huge, b"\x91" * 2000, b"[" * 2000))
    return bytes(data)


def mutated(choose, value, keep_type=0.9):
    """A copy of nested data with one part changed, mostly to an absurd value of the same type."""
    if isinstance(value, tuple | list | dict) and value and choose.random() < 0.93:
        copy = dict(value) if isinstance(value, dict) else list(value)
        place = choose.choice(list(value) if isinstance(value, dict) else range(len(value)))
        copy[place] = mutated(choose, value[place], keep_type)
        return copy
    if choose.random() > keep_type:
        return choose.choice(_ANYTHING)
    match value:
        case bool():
            return not value
        case int():
            return choose.choice((*_INTEGERS, max(value - 1, -5), min(value + 1, 2**63), value // 2))
        case float():
            return choose.choice(_FLOATS)
        case str():
            return choose.choice(_DTYPES if value in _DTYPES and choose.random() < 0.8 else _TEXTS)
        case bytes():
            return choose.choice((damaged(choose, value), value * 2, b"", None))
        case dict():
            return dict(choose.sample(list(value.items()), max(len(value) - 1, 0)))
        case tuple() | list():
            return choose.choice((value[1:], value[:-1], value[::-1], value * 2, [-1], [2**40] * 3))
    return choose.choice((0, -1, b"", choose.randbytes(16), "x"))
