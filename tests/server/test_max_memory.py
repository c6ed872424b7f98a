"""`serve --max-memory`."""

import numpy as np
import pytest

import kvstore
from kvserver.cli import parse
from kvserver.limits import MIB, PROCESS_BYTES, TORCH_BYTES, TRANSIT_BYTES
from kvserver.wire.keys import Declare, Intent, MemoryNeeds, Spec
from tests.core.coordinators import limited_catalog
from tests.jobs import FORK, PATIENCE_S, finish, successes


def megabytes(count):
    return np.ones(count * MIB // 4, np.float32)


def test_what_does_not_fit_is_refused_on_every_rank_at_once_and_the_store_goes_on(site):
    first, address = site.serve("--bind=127.0.0.1:0", "--workers=2", "--servers=2")
    second, _ = site.serve("--join", address, f"--max-memory={PROCESS_BYTES + 27 * MIB // 2}")
    refused = FORK.Event()

    def body():
        with kvstore.create(address=address, timeout=PATIENCE_S / 2) as kv:
            kv.init("kept", megabytes(2))
            # Rank 1 does not wait for rank 0 to hear of it.
            assert kv.rank or refused.wait(PATIENCE_S / 2)
            with pytest.raises(kvstore.KVStoreError, match=r"'big'.*Server 1 would need .*114,819,072"):
                kv.init("big", megabytes(3))
            refused.set()
            with pytest.raises(kvstore.KVStoreError, match=r"'a'.* with 1 more, does not fit"):
                kv.init(["a", "b"], [megabytes(2), megabytes(2)])
            with pytest.raises(kvstore.KVStoreError, match="does not fit"):
                kv.pushpull("new", megabytes(3))
            with pytest.raises(kvstore.UnknownKey):
                kv.pull("a")
            kv.barrier()
            kv.init("b", megabytes(2))
            kv.set_optimizer("adam")
            with pytest.raises(kvstore.KVStoreError, match="the optimizer or compression does not fit"):
                kv.push("b", megabytes(2))
            kv.set_optimizer(None)
            return kv.pull("kept").mean(), kv.pushpull("b", megabytes(2)).mean()

    assert successes([one.outcome() for one in [site.spawn(body) for _ in range(2)]]) == [(1, 2)] * 2
    assert [finish(server).returncode for server in (first, second)] == [0, 0]


@pytest.mark.parametrize(
    ("spec", "needs", "pushes", "size_bytes"),
    [
        (Spec("w", "float32", (10_000,)), MemoryNeeds(), 0, 80_000),
        (Spec("w", "float32", (10_000,)), MemoryNeeds(), 3, 200_000),
        (Spec("w", "float32", (10_000,)), MemoryNeeds(compressed=True), 0, 140_000),
        (Spec("w", "float16", (10,)), MemoryNeeds(), 0, 60),
        (Spec("w", "bfloat16", (10,)), MemoryNeeds(True, 2), 0, 180 + TORCH_BYTES),
        (Spec("w", "float32", (100, 100), sparse=True), MemoryNeeds(), 0, 40_000),
    ],
)
def test_a_key_counts_with_all_that_is_kept_for_it_until_it_is_freed(spec, needs, pushes, size_bytes):
    def catalog(room_bytes):
        made = limited_catalog(PROCESS_BYTES + 1024 + room_bytes)
        made.memory.open_pushes = pushes
        made.reserve(("scope",), needs)
        return made

    with pytest.raises(kvstore.KVStoreError, match="does not fit"):
        catalog(size_bytes - 1).declare(0, Declare(0, ("scope",), Intent.INIT, (spec,)))
    roomy = catalog(size_bytes)
    with pytest.raises(kvstore.KVStoreError, match="does not fit"):
        roomy.declare(0, Declare(0, ("scope",), Intent.INIT, (spec, Spec("more", "int8", ()))))
    for segment in range(2):
        (layout,) = roomy.declare(0, Declare(1, ("scope",), Intent.INIT, (spec,)))
        assert (layout.pieces[0].segment, layout.pieces[0].lo, len(roomy)) == (segment, 0, 1)
        roomy.remove(("scope",))
        assert roomy.replica_sets.freed.pop() == segment


@pytest.mark.parametrize(("values", "each_bytes"), [(1000, 8000), (10**7, TRANSIT_BYTES)])
def test_every_worker_counts_with_its_messages_in_transit(values, each_bytes):
    def declare(workers):
        catalog = limited_catalog(PROCESS_BYTES + 1024 + 8 * values + 8 * each_bytes)
        catalog.memory.workers = workers
        spec = Spec("w", "float32", (values,))
        return catalog.declare(0, Declare(0, (), Intent.INIT, (spec,)))

    assert len(declare(8)) == 1
    with pytest.raises(kvstore.KVStoreError, match="does not fit"):
        declare(9)


@pytest.mark.parametrize(
    ("text", "size"),
    [("8G", 8 * 2**30), (" 1.5 GiB", 3 * 2**29), ("512mb", 2**29), ("8Gi", 8 * 2**30), ("4096", 4096)],
)
def test_sizes_as_people_write_them(text, size):
    assert parse(["serve", "--max-memory", text]).max_memory == size


@pytest.mark.parametrize("text", ["", "0", "0.1", "G", "8X", "1,5G", "nan", "1e9", "99999999999T"])
def test_what_is_not_a_size_is_refused(text, capsys):
    with pytest.raises(SystemExit):
        parse(["serve", "--max-memory", text])
    assert f"expected a size such as 8G, 1.5GiB or 512M, got {text!r}" in capsys.readouterr().err


def test_a_scopes_optimizer_state_is_counted_until_its_last_key_has_been_deleted():
    catalog = limited_catalog(PROCESS_BYTES + TORCH_BYTES + 100 * MIB)

    def declare(name, size):
        catalog.declare(0, Declare(0, ("scope",), Intent.INIT, (Spec(name, "float32", (size,)),)))

    catalog.reserve(("scope",), MemoryNeeds(True, 2))
    for name in "ab":
        declare(name, 1)
    for name in "ab":
        with pytest.raises(kvstore.KVStoreError, match="does not fit"):
            declare("large", 10_000_000)
        catalog.delete(("scope",), [name])
    declare("large", 10_000_000)
