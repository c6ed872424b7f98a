"""`serve --max-memory`."""

import numpy as np
import pytest

import kvstore
from kvserver.cli import _parser
from kvserver.core.control.catalog import Catalog
from kvserver.core.placement import Placer
from kvserver.limits import MIB
from kvserver.wire.control import Declare, Intent, Spec
from tests.jobs import FORK, PATIENCE_S, finish, successes


def megabytes(count):
    return np.ones(count * MIB // 4, np.float32)


def test_what_does_not_fit_is_refused_on_every_rank_at_once_and_the_store_goes_on(site):
    first, address = site.serve("--bind=127.0.0.1:0", "--workers=2", "--servers=2")
    second, _ = site.serve("--join", address, "--max-memory=4.5M")
    refused = FORK.Event()

    def body():
        with kvstore.create(address=address, timeout=PATIENCE_S / 2) as kv:
            kv.init("kept", megabytes(2))
            # Rank 1 does not wait for rank 0 to hear of it.
            assert kv.rank or refused.wait(PATIENCE_S / 2)
            with pytest.raises(kvstore.KVStoreError, match=r"'big'.*Server 1 would need .*4,718,592"):
                kv.init("big", megabytes(3))
            refused.set()
            with pytest.raises(kvstore.KVStoreError, match=r"'b'.* does not fit"):
                kv.init(["a", "b"], [megabytes(2), megabytes(2)])
            with pytest.raises(kvstore.KVStoreError, match="does not fit"):
                kv.pushpull("new", megabytes(3))
            with pytest.raises(kvstore.UnknownKey):
                kv.pull("a")
            kv.barrier()
            kv.init("b", megabytes(2))
            return kv.pull("kept").mean(), kv.pushpull("b", megabytes(2)).mean()

    assert successes([one.outcome() for one in [site.spawn(body) for _ in range(2)]]) == [(1, 2)] * 2
    assert [finish(server).returncode for server in (first, second)] == [0, 0]


@pytest.mark.parametrize(
    ("spec", "needs"),
    [
        (Spec("w", "float32", (10_000,)), 80_000),
        (Spec("w", "float16", (10,)), 60),
        (Spec("w", "float32", (100, 100), sparse=True), 40_000),
    ],
)
def test_a_key_counts_with_its_running_total_and_a_refusal_uses_up_nothing(spec, needs):
    catalog = Catalog(Placer([1.0], limits_bytes=[needs]))
    with pytest.raises(kvstore.KVStoreError, match="does not fit"):
        catalog.declare(0, Declare(0, (), Intent.INIT, (spec, Spec("more", "int8", ()))))

    (layout,) = catalog.declare(0, Declare(1, (), Intent.INIT, (spec,)))

    assert (layout.pieces[0].segment, layout.pieces[0].lo, len(catalog)) == (0, 0, 1)


@pytest.mark.parametrize(
    ("text", "size"), [("8G", 8 * 2**30), (" 1.5 GiB", 3 * 2**29), ("512mb", 2**29), ("4096", 4096)]
)
def test_sizes_as_people_write_them(text, size):
    assert _parser().parse_args(["serve", "--max-memory", text]).max_memory == size


@pytest.mark.parametrize("text", ["", "0", "0.1", "G", "8X", "1,5G", "nan", "1e9", "99999999999T"])
def test_what_is_not_a_size_is_refused(text, capsys):
    with pytest.raises(SystemExit):
        _parser().parse_args(["serve", "--max-memory", text])
    assert f"expected a size such as 8G, 1.5GiB or 512M, got {text!r}" in capsys.readouterr().err
