"""Patches between versions of a model, and copies of what a segment used to hold."""

import contextlib
import itertools
import random

import numpy as np
import pytest

from kvserver.core.shard.contents.contents import Contents
from kvserver.core.shard.contents.sums import Contribution
from kvserver.core.shard.contents.tables.fixed_table import FixedTable
from kvserver.errors import ProtocolError
from kvserver.updates import TorchUpdates
from kvserver.wire import patches
from kvserver.wire.data import Op, Open
from kvserver.wire.keys import Spec
from kvserver.wire.pages import Columns, pack_pages
from kvserver.wire.update_rules import Rule, checked_settings

HEADER = patches.PatchHeader(2, 1, 1)
ADAM = Rule("adam", checked_settings("adam", {}))
ROWS, WIDTH = 50, 7


def changed(words, share, generator):
    return np.where(generator.random(words.size) < share, words + 1, words).astype(np.uint16)


def patch_between(old, new):
    change = patches.update(old := old.copy(), new, 0)
    assert np.array_equal(old, new)
    return patches.pack(HEADER, [change] if change else [])


@pytest.mark.parametrize("share", [0, 0.0001, 0.004, 0.01, 0.5, 0.9, 1])
def test_patches_make_any_mix_of_their_versions_exact(share):
    generator = np.random.default_rng(0)
    versions = [generator.integers(2**16, size=100_000, dtype=np.uint16)]
    for _ in range(3):
        versions.append(changed(versions[-1], share, generator))
    mix = np.choose(generator.integers(4, size=100_000), versions)
    for old, new in itertools.pairwise(versions):
        patch = patch_between(old, new)
        assert len(patch) <= min(3.3 * share + 0.005, 2.001) * old.size
        patches.apply(patch, mix.view(np.uint8))
    assert np.array_equal(mix, versions[-1])


@pytest.mark.parametrize("gap", [0, 253, 254, 255, 256, 509, 510, 511])
def test_gaps_around_what_a_byte_holds(gap):
    old = np.zeros(2000, np.uint16)
    new = old.copy()
    new[[gap, 2 * gap + 1]] = 7
    patches.apply(patch_between(old, new), old.view(np.uint8))
    assert np.array_equal(old, new)


def test_a_patch_that_does_not_fit_is_refused():
    patch = patch_between(np.zeros(100, np.uint16), np.eye(100, dtype=np.uint16)[-1])
    for data, size in ((patch, 100), (patch[:-1], 200)):
        with pytest.raises(ProtocolError, match="malformed patch"):
            patches.apply(data, np.zeros(size, np.uint8))


def step(values, choose):
    size, gradient = ROWS * WIDTH, np.full(ROWS * WIDTH, choose.random(), values.stored.dtype)
    if isinstance(values, FixedTable):
        ids = np.array(sorted(choose.sample(range(ROWS), choose.randint(0, 9))), np.int64)
        rows = Contribution(0, gradient.reshape(ROWS, WIDTH)[ids], 1.0, False, ids)
        values.close(0, size, Op.SUM, ADAM, rows, None, 1.0)
        return
    for lo, hi in itertools.pairwise([0, *sorted(choose.sample(range(1, size), 3)), size]):
        values.close(lo, hi, Op.SUM, ADAM, Contribution(lo, gradient[lo:hi], 1.0, False), None, 1.0)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("kind", [Contents, FixedTable])
@pytest.mark.parametrize("seed", range(6))
def test_old_values_stay_as_they_were_and_can_be_put_back(seed, kind, dtype):
    choose, size = random.Random(seed), ROWS * WIDTH
    spec = Spec("key", dtype, (ROWS, WIDTH), kind is FixedTable)
    values = kind(Open(0, 0, size, (), spec, 0), TorchUpdates())
    for _ in range(seed % 3):
        step(values, choose)
    lo, hi = sorted(choose.sample(range(size + 1), 2))

    def now(lo, hi):
        with contextlib.closing(values.freeze(Columns.SAVED)) as view:
            return list(view.pages(lo, hi))

    (before,), part, old = now(0, size), pack_pages(now(lo, hi)), values.freeze(Columns.SAVED)
    for _ in range(5):
        step(values, choose)
        assert pack_pages(old.pages(lo, hi)) == part
    assert pack_pages(now(lo, hi)) != part
    for page in old.undo_pages():
        values.load(page)
    (after,) = now(0, size)
    assert after.facts == before.facts
    assert all(np.array_equal(after.arrays[name], array) for name, array in before.arrays.items())
