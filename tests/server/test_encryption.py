"""Encryption: what crosses the network, who follows suit, and that nobody settles for less."""

import itertools

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM, AESOCB3

import kvstore
from kvserver.errors import ProtocolError
from kvserver.observe.display import status_text
from kvserver.observe.status import fetch_status
from kvserver.transport import cipher
from kvserver.transport.address import Address
from tests.jobs import PATIENCE_S, SOCKETS_ONLY, eventually, finish, successes
from tests.proxy import run_behind_relays

ANY_PORT = "--bind=127.0.0.1:0"


def take_part(**options):
    with kvstore.create(timeout=PATIENCE_S / 2, **options) as kv:
        return set(kv.pushpull("w", np.full(500_000, kv.rank + 1.0)).tolist())


@pytest.mark.parametrize("flags", [("--no-encrypt",), ()], ids=["plain", "by default"])
def test_values_and_names_are_readable_on_the_wire_only_without_it(site, flags):
    def body(kv, data, control):
        value = np.frombuffer(b"a secret value. " * 1000, np.uint8)
        assert (kv.pushpull("a secret name", value.copy()) == value).all()
        for lane, words in (
            (data.up, b"secret name"),
            (data.up, b"secret value"),
            (data.down, b"secret value"),
        ):
            assert (words in lane.passed) == bool(flags)
        assert b"secret" not in control.up.passed + control.down.passed

    assert finish(run_behind_relays(site, body, "sesame", flags)).returncode == 0


@pytest.mark.parametrize("direction", ["up", "down"])
def test_a_bit_that_is_changed_on_the_way_is_an_error_and_not_a_wrong_value(site, direction):
    def body(kv, data, _):
        kv.init("w", np.zeros(100_000))
        lane = getattr(data, direction)
        lane.flip_at = len(lane.passed) + 50_000
        with pytest.raises(kvstore.KVStoreError, match="changed, repeated or reordered"):
            kv.pushpull("w", np.ones(100_000))

    assert finish(run_behind_relays(site, body, "sesame")).returncode == 1


@pytest.mark.parametrize("direction", ["up", "down"])
def test_a_message_that_is_played_again_is_refused(site, direction):
    def body(kv, data, _):
        kv.init("w", np.zeros(10))
        lane, before = getattr(data, direction), len(getattr(data, direction).passed)
        kv.pushpull("w", np.ones(10))
        kv.barrier()
        lane.sink.sendall(first_message(lane.passed[before:]))
        with pytest.raises(kvstore.KVStoreError, match="changed, repeated or reordered"):
            eventually(lambda: kv.pushpull("w", np.ones(10)) is None, "a refusal")

    assert finish(run_behind_relays(site, body, "sesame")).returncode == 1


def first_message(stream):
    """It has one frame of ZeroMQ's: flags, a length of one byte or of eight, and the rest."""
    start = 9 if stream[0] & 2 else 2
    return stream[: start + int.from_bytes(stream[1:start], "big")]


def ends(monkeypatch, worker_prefers_ocb3=False, server_prefers_ocb3=False):
    monkeypatch.setattr(cipher, "prefers_ocb3", iter([worker_prefers_ocb3, server_prefers_ocb3]).__next__)
    return cipher.Cipher(b"secret", serves=False), cipher.Cipher(b"secret", serves=True)


def opened(end, message, *sizes):
    header = end.open_header(bytes(message))
    return [bytes(header), *(bytes(end.next_payload(0, size).open()) for size in sizes)]


@pytest.mark.parametrize("preferences", list(itertools.product([False, True], repeat=2)), ids=str)
def test_keys_are_renewed_and_ocb3_is_used_only_if_both_ends_prefer_it(monkeypatch, preferences):
    monkeypatch.setattr(cipher, "KEY_LIFE_BYTES", 100)
    (worker, server), keys = ends(monkeypatch, *preferences), set()
    for size in range(40):
        for sender, receiver in ((worker, server), (server, worker)):
            assert opened(receiver, sender.seal([b"head", b"x" * size]), size) == [b"head", b"x" * size]
            keys.add(sender._out.key.encrypt(bytes(12), b"", None))
    assert len(keys) > 20
    assert {type(end._out.key) for end in (worker, server)} == {AESOCB3 if all(preferences) else AESGCM}


def test_no_message_is_taken_changed_or_in_another_place():
    worker = cipher.Cipher(b"secret", serves=False)
    first, second = (bytes(worker.seal([b"head", b"one", b"two"])) for _ in range(2))
    changed = [first[:at] + bytes([first[at] ^ 1]) + first[at + 1 :] for at in range(len(first))]
    swapped = first[:-38] + first[-19:] + first[-38:-19]
    assert opened(cipher.Cipher(b"secret", serves=True), first, 3, 3) == [b"head", b"one", b"two"]
    for secret, serves, message in [
        *((b"secret", True, one) for one in (second, swapped, first[:-1], first + b"!", b"", *changed)),
        (b"secret", False, first),
        (b"another", True, first),
    ]:
        with pytest.raises(ProtocolError, match="changed, repeated or reordered"):
            opened(cipher.Cipher(secret, serves=serves), message, 3, 3)


def test_joining_servers_and_workers_follow_the_coordinator(site, monkeypatch):
    first, address = site.serve(ANY_PORT, "--workers=2", "--servers=2")
    second, _ = site.serve("--join", address)
    assert status_text(fetch_status(Address.parse(address), "")).startswith("forming, 0 keys, encrypted")
    # Two workers on a host without a server sum their pushes.
    monkeypatch.setattr("kvstore.store.factory.host_id", lambda: "another host")

    def body():
        with kvstore.create(address=address, timeout=PATIENCE_S / 2) as kv:
            return bool(kv._engine.worker.start.neighbours), take_part()

    assert successes([one.outcome() for one in [site.spawn(body) for _ in range(2)]]) == [(True, {3})] * 2
    for result in map(finish, (first, second)):
        assert (result.returncode, result.stderr) == (0, "")


def test_who_asks_for_it_does_not_join_a_job_without_it(site):
    _, address = site.serve(ANY_PORT, "--workers=1", env={"KV_ENCRYPT": "off"})
    refusal = f"encryption was asked for, but the job at {address} has none"

    error = site.spawn(take_part, KV_ADDRESS=address, KV_ENCRYPT="1").outcome()
    assert (type(error), refusal in str(error)) == (kvstore.Mismatch, True)
    server = site.run("serve", "--join", address, "--encrypt")
    assert (server.returncode, server.stdout, refusal in server.stderr) == (1, "", True)
    error = site.spawn(take_part, KV_ADDRESS=address, KV_ENCRYPT="maybe").outcome()
    assert (type(error), str(error)) == (kvstore.Mismatch, "KV_ENCRYPT must be 1 or 0, not 'maybe'")

    assert site.spawn(take_part, KV_ADDRESS=address, KV_ENCRYPT="0", **SOCKETS_ONLY).outcome() == {1}
