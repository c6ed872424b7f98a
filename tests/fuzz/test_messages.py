"""Damaged bytes parse as a well-formed message or are refused. Absurd messages crash no machine."""

import contextlib

import msgpack
import numpy as np
import pytest

from kvserver.core.control.coordinator import Coordinator
from kvserver.core.control.job.workers import Elasticity
from kvserver.core.shard.shard import Shard
from kvserver.errors import Mismatch, ProtocolError
from kvserver.limits import TICK_S
from kvserver.observe.display import status_text
from kvserver.updates import TorchUpdates
from kvserver.wire.control import AskStatus, Confirmed, JoinServer, JoinWorker, Resume, Serve, Status, Step
from kvserver.wire.data import Batch, Push, Rejected
from kvserver.wire.framing import (
    BANNER,
    cut_frames,
    decode_batch,
    decode_control,
    encode_batch,
    encode_control,
    join_frames,
)
from tests.fuzz.mutations import SEEDS, damaged, mutated, seeded


def framed(batch):
    payloads = []
    return encode_batch(batch, lambda payload: payloads.append(payload) or len(payloads) - 1), payloads


def parsed(header, payloads):
    return decode_batch(header, lambda place, _: payloads[place])


def controls(*logs):
    return [message for log in logs for message in log if not isinstance(message, Batch)]


def spoiled(choose, data):
    return damaged(choose, data) if choose.random() < 0.5 else repacked(choose, data, keep_type=0.5)


def repacked(choose, data, **options):
    return msgpack.packb(mutated(choose, msgpack.unpackb(data), **options))


def test_a_damaged_control_message_is_refused_or_is_another_valid_one(traffic):
    frames = list(map(encode_control, controls(*traffic)))
    refused = 0
    for choose, seed in seeded(10 * SEEDS):
        with seed:
            frame = choose.choice(frames)
            body = spoiled(choose, frame.removeprefix(BANNER + b"\n"))
            try:
                message = decode_control(choose.choice([BANNER + b"\n" + body, damaged(choose, frame)]))
            except (ProtocolError, Mismatch):
                refused += 1
            else:
                assert repr(decode_control(encode_control(message))) == repr(message)
    assert SEEDS < refused < 10 * SEEDS


def test_a_damaged_batch_is_refused_or_is_another_valid_one(traffic):
    batches = [framed(one) for one in traffic.shard + traffic.worker if isinstance(one, Batch)]
    refused = 0
    for choose, seed in seeded(10 * SEEDS):
        with seed:
            header, payloads = choose.choice(batches)
            try:
                batch = parsed(spoiled(choose, header), payloads)
            except ProtocolError:
                refused += 1
            else:
                assert repr(parsed(*framed(batch))) == repr(batch)
    assert SEEDS < refused < 10 * SEEDS


def test_every_truncation_is_refused(traffic):
    for frame in map(encode_control, controls(*traffic)):
        for size in range(len(frame)):
            with pytest.raises((ProtocolError, Mismatch)):
                decode_control(frame[:size])
    for header, payloads in (framed(one) for one in traffic.shard if isinstance(one, Batch)):
        for size in range(0, len(header), 7):
            with pytest.raises(ProtocolError):
                parsed(header[:size], payloads)


def test_frames_that_are_cut_come_together_again():
    for choose, seed in seeded():
        with seed:
            frames = [choose.randbytes(choose.randint(0, 13)) for _ in range(choose.randint(1, 4))]
            pieces = list(cut_frames(frames, 4))
            assert max(map(len, pieces)) <= 4
            assert list(map(bytes, join_frames(pieces, 4))) == frames


def absurd_batch(choose, batch):
    """One that gets past the parser, and the place of its absurd entry."""
    header, payloads = framed(batch)
    acknowledged, arrived_s, entries, *rest = msgpack.unpackb(header)
    while True:
        place = choose.randrange(len(entries))
        entry = entries[place]
        for _ in range(choose.choice((1, 1, 2))):
            entry = mutated(choose, entry)
        with contextlib.suppress(ProtocolError):
            plain = acknowledged, arrived_s, [*entries[:place], entry, *entries[place + 1 :]], *rest
            return parsed(msgpack.packb(plain), payloads), place


def absurd_control(choose, message):
    while True:
        with contextlib.suppress(ProtocolError):
            body = encode_control(message).removeprefix(BANNER + b"\n")
            return decode_control(BANNER + b"\n" + repacked(choose, body))


class Replay:
    """Feeds a shard one worker's batches, as if each of its workers had sent them."""

    def __init__(self, serve):
        self.shard = Shard(TorchUpdates())
        self.shard.receive_control(serve)
        self._received = [0] * serve.workers

    def send(self, sender, batch):
        """Return whether any of it was refused."""
        try:
            self.shard.receive(sender, batch._replace(acknowledged=self._received[sender]), 0.0)
            answers = self.shard.drain(0.0)
        except (ProtocolError, MemoryError):
            return True
        for receiver, answer in answers:
            self._received[receiver] += bool(answer.entries)
            parsed(*framed(answer))
        return any(type(entry) is Rejected for _, answer in answers for entry in answer.entries)

    def values(self):
        # Keys of this workload that share a page lie at its front.
        return {number: one.contents.stored[:8192].tobytes() for number, one in self.shard.segments.items()}


def test_an_absurd_batch_does_not_crash_a_shard_and_a_refused_one_changes_no_value(traffic):
    (serve,) = (one for one in traffic.shard if isinstance(one, Serve))
    batches = [one for one in traffic.shard if isinstance(one, Batch) and one.entries]
    refusals = 0
    for choose, seed in seeded():
        with seed, np.errstate(all="ignore"):
            workers = choose.choice((1, 2))
            deterministic, elastic = choose.random() < 0.3, choose.random() < 0.3 and not serve.asynchronous
            replay = Replay(serve._replace(workers=workers, deterministic=deterministic, elastic=elastic))
            steps = [(sender, batch) for batch in batches for sender in range(workers)]
            moment = choose.randrange(len(steps))
            for step in steps[:moment]:
                replay.send(*step)
            sender, batch = steps[moment]
            (batch, place), before = absurd_batch(choose, batch), replay.values()

            refused = replay.send(sender, batch)

            pushes = [entry for entry in batch.entries if type(entry) is Push]
            changed = {number for number, _ in before.items() - replay.values().items()}
            assert changed <= {push.segment for push in pushes}, batch
            assert not (refused and changed and pushes == [batch.entries[place]]), batch.entries[place]
            refusals += refused
            # What it accepted must not blow up later either.
            for step in steps[moment + 1 :] if not refused else ():
                replay.send(*step)
    assert refusals > SEEDS / 10


def test_an_absurd_control_message_does_not_crash_the_coordinator(traffic):
    hello = next(one for one in traffic.coordinator if isinstance(one, JoinWorker))
    newcomer = [(b"c", hello)] + [
        (peer, one) for one in (Step(99), Resume(100, ())) for peer in (b"c", b"a", b"b")
    ]
    for choose, seed in seeded(2 * SEEDS):
        with seed:
            elastic = choose.random() < 0.5
            coordinator = Coordinator(2 + elastic, 1, elasticity=Elasticity(2, 0) if elastic else None)
            steps = [
                (peer, message)
                for message in traffic.coordinator
                for peer in ([b"server"] if isinstance(message, JoinServer | Confirmed) else [b"a", b"b"])
            ]
            steps[4:4] = [*newcomer, (b"server", Confirmed(2))] if elastic else []
            for _ in range(choose.choice((1, 1, 3))):
                # Joining has the most fields.
                moment = int(len(steps) * choose.random() ** 3)
                peer, message = steps[moment]
                misplaced = choose.choice([choose.choice(steps)[1], choose.choice(controls(traffic.worker))])
                steps[moment] = peer, absurd_control(choose, message) if choose.random() < 0.7 else misplaced
            for step in [*steps, (b"anyone", AskStatus())]:
                coordinator.receive(*step)
                if choose.random() < 0.1:
                    coordinator.tick(TICK_S)
                answers = {peer: decode_control(encode_control(one)) for peer, one in coordinator.drain()}
            assert isinstance(answers[b"anyone"], Status)
            assert status_text({**answers[b"anyone"].job, "encrypted": False}).replace("\n", "").isprintable()
