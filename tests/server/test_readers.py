"""No process keeps what has been deleted, and readers get only a share of a job's coordinator."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import kvstore
from kvserver.limits import CHUNK_VALUES, CLIENT_REQUEST_KEYS, MIB
from kvserver.wire.control import JoinWorker, Role
from kvserver.wire.keys import Declare, Intent, Inventory, Listed, ListMore, Placed, Spec
from kvstore.ops import inventory
from tests.core.coordinators import exchange, started
from tests.jobs import eventually
from tests.server.test_persistent import Store


def test_the_room_of_deleted_small_keys_is_reused(site):
    store = Store(site, "--max-memory=200M")
    server = psutil.Process(store.servers[0].pid)

    def body(kv):
        sizes_bytes = []
        for turn in range(24):
            names = [f"{turn}.{number}" for number in range(256)]
            kv.init(names, [np.full(CHUNK_VALUES, number, np.float64) for number in range(256)])
            del names[turn]
            kv.delete(names)
            sizes_bytes.append(server.memory_info().rss)
        assert [set(kv.pull(f"{turn}.{turn}")) for turn in range(24)] == [{turn} for turn in range(24)]
        return sizes_bytes[-1] - sizes_bytes[3]

    # The 20 turns make 160 MiB of keys.
    assert store.job(body, workers=1)[0] < 40 * MIB


def test_deleting_small_keys_of_any_size_leaves_their_neighbours_and_those_of_replicas_alone(site):
    sizes = np.random.default_rng(0).integers(1, CHUNK_VALUES, 60)
    order = np.random.default_rng(1).permutation(60).tolist()

    def body(kv):
        kv.init(list(range(60)), [np.zeros(size, np.float32) for size in sizes])
        kv.set_optimizer("sgd", lr=1, momentum=1)
        for turn in range(5):
            left = sorted(order[10 * turn :])
            kv.push(left, [np.full(sizes[name], -name, np.float32) for name in left], op="mean")
            kv.delete(order[10 * turn : 10 * turn + 10])

    def read(kv):
        names = kv.keys()
        return {name: set(kv.pull(name).tolist()) for name in names}

    store = Store(site, "--replicas=2", servers=2)
    store.job(body)
    assert store.client(read) == {name: {15 * name} for name in order[50:]}
    store.servers.pop().kill()
    eventually(lambda: len(store.status()["servers"]) == 1, "the loss is noticed")
    assert store.client(read) == {name: {15 * name} for name in order[50:]}


def test_an_optimizers_reservation_ends_with_its_scopes_last_key(site):
    def body(kv):
        def train(name):
            kv.set_optimizer("adam")
            kv.push(name, kvstore.Rows(np.arange(1), np.ones((1, 250), np.float32)))

        kv.init_table("small", (1, 250))
        train("small")
        kv.delete("small")
        kv.set_optimizer(None)
        kv.init_table("large", (330_000, 250), std=0)
        with pytest.raises(kvstore.KVStoreError, match="the optimizer or compression does not fit"):
            train("large")

    Store(site, "--max-memory=700M").job(body)


def test_no_process_keeps_a_model_that_another_has_deleted(site):
    store = Store(site)

    def body(worker):
        with kvstore.connect(store.address) as reader, kvstore.connect(store.address) as deleter:
            worker.publish("kept", {})
            reader.fetch("kept")
            for name in range(20):
                worker.publish(name, {"w": np.full(MIB, name, np.uint8)})
                assert reader.fetch(name)[1]["w"][0] == name
                deleter.delete(name)
            for kv in (worker, reader):
                eventually(lambda kv=kv: list(kv._session.published) == [((), "kept")], "the copies are gone")

    store.job(body, workers=1)


def test_many_threads_list_and_pull_many_keys_beside_a_job(site):
    store, names = Store(site), list(range(3 * CLIENT_REQUEST_KEYS))

    def body(kv):
        kv.init(names, [np.full(1, name) for name in names])
        kv.scope("inner").init("key", np.ones(1))
        kv.publish("policy", {})
        with kvstore.connect(store.address) as reader, ThreadPoolExecutor(128) as pool:
            lists = [pool.submit(reader.keys) for _ in range(16)]
            found = [pool.submit(reader.__contains__, name) for name in names[:128]]
            values = pool.submit(reader.pull, names)
            while not all(one.done() for one in lists):
                kv.barrier()
            assert [one.result() for one in lists] == [[*names, "policy"]] * 16
            assert all(one.result() for one in found)
            assert np.concatenate(values.result()).tolist() == names
            assert len(inventory.infos(reader._engine, (), nested=True)) == len(names) + 2

    store.job(body, workers=1)


def test_beside_a_job_any_number_of_clients_get_a_fixed_number_of_keys_in_each_tick():
    coordinator, _ = started(["host"], ["host"])
    specs = tuple(Spec(name, "int8", ()) for name in range(4000))
    coordinator.receive(b"0", Declare(0, (), Intent.INIT, specs))
    clients = [b"client %d" % number for number in range(8)]
    for client in clients:
        coordinator.receive(client, JoinWorker(None, "host", "", 10, False, None, role=Role.READER))
    exchange(coordinator)
    for client in clients:
        coordinator.receive(client, Inventory(0))
    listed, counts = {client: [] for client in clients}, []
    for _ in range(5):
        counts.append(0)
        while parts := [item for item in exchange(coordinator) if isinstance(item[1], Listed)]:
            for client, part in parts:
                assert len(part.keys) <= CLIENT_REQUEST_KEYS
                listed[client] += [one.spec for one in part.keys]
                counts[-1] += len(part.keys)
                if part.has_more:
                    coordinator.receive(client, ListMore(0))
        coordinator.receive(b"0", Declare(1, (), Intent.INIT, specs[:100]))
        assert [type(message) for peer, message in exchange(coordinator) if peer == b"0"][-1] is Placed
        coordinator.tick(0.2)
    assert max(counts) <= 10_000 + CLIENT_REQUEST_KEYS
    assert list(listed.values()) == [list(specs)] * 8
