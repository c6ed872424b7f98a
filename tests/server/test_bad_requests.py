"""What the servers cannot hold is refused, or fails the one that asked for it. The store goes on."""

import resource

import numpy as np
import psutil
import pytest

import kvstore
from kvserver.limits import MIB
from kvserver.observe.memory import free_bytes
from kvserver.wire.keys import Draft
from tests.jobs import eventually
from tests.server.test_persistent import Store


def rows(width):
    return kvstore.Rows(np.arange(1), np.ones((1, width), np.float32))


@pytest.mark.parametrize("flags", [[], ["--max-memory=1000T"]], ids=str)
def test_what_the_machine_cannot_hold_is_refused(site, flags):
    """The tables that are accepted are zeros, which take no memory until they are written."""
    height = free_bytes() * 7 // 10 // 256

    def body(kv):
        kv.init("kept", np.ones(3))
        for shape in [(10**11, 64), (2 * height, 64), (None, 2**28)]:
            with pytest.raises(kvstore.KVStoreError, match=r"'t'.* does not fit"):
                kv.init_table("t", shape, std=0)
        kv.barrier()  # Otherwise a rank that is ahead has created the key, and the error is another.
        kv.init_table("t", (height, 64), std=0)
        with pytest.raises(kvstore.KVStoreError, match=r"'u'.* does not fit. The machine of server"):
            kv.init_table("u", (height, 64), std=0)
        kv.set_optimizer("adam")
        with pytest.raises(kvstore.KVStoreError, match="the optimizer or compression does not fit"):
            kv.push("t", rows(64))
        kv.barrier()
        kv.set_optimizer(None)
        kv.delete("t")
        kv.init_table("u", (height, 64), std=0)
        kv.push("u", rows(64))
        return kv.read_rows("u", [0]).mean().item()

    def draft(kv):
        with pytest.raises(kvstore.KVStoreError, match=r"'policy'.* does not fit"):
            kv._engine.request("a draft", lambda id: Draft(id, (), "policy", 10**13, 0))
        return kv.keys(), kv.publish("policy", {})

    store = Store(site, *flags, servers=2)
    assert store.job(body) == [2, 2]
    assert store.client(draft) == (["kept", "u"], 1)
    store.stop()


def test_a_store_in_the_scripts_own_process_refuses_it_too():
    with kvstore.create("local") as kv:
        with pytest.raises(kvstore.KVStoreError, match="does not fit"):
            kv.init_table("t", (10**11, 64))
        assert kv.pushpull("t", np.ones(1)) == 1


def test_a_failed_allocation_fails_the_call_or_the_job_and_not_the_server(site):
    def prepare(kv):
        kv.init_table("rows", (MIB, 64), std=0)
        kv.init_table("wide", (None, 2**14), std=0)
        kv.init("kept", np.zeros(1, np.float32))
        kv.set_optimizer("sgd", lr=1)
        kv.push("kept", -np.ones(1, np.float32))

    def large_key(kv):
        kv.init_table("large", (MIB, 64), std=0)

    def large_state(kv):
        kv.set_optimizer("adam")
        kv.push("rows", rows(64))
        kv.num_rows("rows")

    def wide_table(kv):
        kv.init_table("wider", (None, 2**16), std=0)

    def read(kv):
        with pytest.raises(kvstore.KVStoreError, match="MemoryError"):
            kv.read_rows("wide", np.arange(2**12))
        with pytest.raises(kvstore.ServerLost, match="ran out of memory"):
            kv.publish("policy", {"w": np.zeros(200 * MIB, np.uint8)})

    store = Store(site)
    store.job(prepare, workers=1)
    server = psutil.Process(store.servers[0].pid)
    server.rlimit(resource.RLIMIT_AS, (server.memory_info().vms + 100 * MIB, resource.RLIM_INFINITY))
    for body in (large_key, large_state, wide_table):
        (error,) = [worker.outcome() for worker in store.start(body, workers=1)]
        assert type(error) is kvstore.KVStoreError, body.__name__
        assert "memory" in str(error).lower()
        eventually(lambda: store.state() == "idle", "the job has ended")
    store.client(read)
    assert store.client(lambda kv: (kv.keys(), kv.pull("kept").item())) == (["rows", "wide", "kept"], 1)
    store.stop()
