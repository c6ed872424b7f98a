"""`--encrypt`: what then crosses the network, who follows suit, and that nobody settles for less."""

import numpy as np
import pytest

import kvstore
from kvserver.observe.display import status_text
from kvserver.observe.status import fetch_status
from kvserver.transport.address import Address
from tests.jobs import PATIENCE_S, SOCKETS_ONLY, finish, successes
from tests.store.relay import run_behind_relays

ANY_PORT = "--bind=127.0.0.1:0"


def take_part(**options):
    with kvstore.create(timeout=PATIENCE_S / 2, **options) as kv:
        return set(kv.pushpull("w", np.full(500_000, kv.rank + 1.0)).tolist())


@pytest.mark.parametrize("flags", [(), ("--encrypt",)], ids=["plain", "encrypted"])
def test_values_and_names_are_readable_on_the_wire_only_without_it(site, flags):
    def body(kv, data, control):
        value = np.frombuffer(b"a secret value. " * 1000, np.uint8)
        assert (kv.pushpull("a secret name", value.copy()) == value).all()
        for lane, words in (
            (data.up, b"secret name"),
            (data.up, b"secret value"),
            (data.down, b"secret value"),
        ):
            assert (words in lane.passed) == (not flags)
        assert b"secret" not in control.up.passed + control.down.passed

    assert finish(run_behind_relays(site, body, "sesame", flags)).returncode == 0


@pytest.mark.parametrize("direction", ["up", "down"])
def test_a_bit_that_is_changed_on_the_way_is_an_error_and_not_a_wrong_value(site, direction):
    def body(kv, data, _):
        kv.init("w", np.zeros(100_000))
        lane = getattr(data, direction)
        lane.flip_at = len(lane.passed) + 50_000
        with pytest.raises(kvstore.ServerLost, match="lost its connection to server 0"):
            kv.pushpull("w", np.ones(100_000))

    assert finish(run_behind_relays(site, body, "sesame", ["--encrypt"])).returncode == 1


def test_joining_servers_relays_and_workers_follow_the_coordinator(site, monkeypatch):
    first, address = site.serve(ANY_PORT, "--workers=2", "--servers=2", "--encrypt")
    second, _ = site.serve("--join", address)
    assert status_text(fetch_status(Address.parse(address), "")).startswith("forming, 0 keys, encrypted")
    # Two workers on a host without a server get a relay.
    monkeypatch.setattr("kvstore.store.factory.host_id", lambda: "another host")

    def body():
        with kvstore.create(address=address, timeout=PATIENCE_S / 2) as kv:
            return kv._engine.worker.start.relayed, take_part()

    assert successes([one.outcome() for one in [site.spawn(body) for _ in range(2)]]) == [(True, {3})] * 2
    for result in map(finish, (first, second)):
        assert (result.returncode, result.stderr) == (0, "")


def test_who_asks_for_it_does_not_join_a_job_without_it(site):
    _, address = site.serve(ANY_PORT, "--workers=1")
    refusal = f"encryption was asked for, but the job at {address} has none"

    error = site.spawn(take_part, KV_ADDRESS=address, KV_ENCRYPT="1").outcome()
    assert (type(error), refusal in str(error)) == (kvstore.Mismatch, True)
    server = site.run("serve", "--join", address, "--encrypt")
    assert (server.returncode, server.stdout, refusal in server.stderr) == (1, "", True)
    error = site.spawn(take_part, KV_ADDRESS=address, KV_ENCRYPT="maybe").outcome()
    assert (type(error), str(error)) == (kvstore.Mismatch, "KV_ENCRYPT must be 1 or 0, not 'maybe'")

    assert site.spawn(take_part, KV_ADDRESS=address, KV_ENCRYPT="0", **SOCKETS_ONLY).outcome() == {1}
