"""Servers that die, freeze, join and leave at any message, also server 0, and connections that break."""

import functools
import os
import random

import numpy as np
import pytest

from kvserver.core.error_feedback import Residuals
from kvserver.core.shard.contents.contents import Contents
from kvserver.core.shard.replicas import log, roles
from kvserver.core.shard.rounds import quorum as late_pushes
from kvserver.core.shard.rounds.rounds import Rounds
from kvserver.core.shard.shard import Shard
from kvserver.core.worker.operations import Operation, Payloads
from kvserver.core.worker.recent_answers import RecentAnswers
from kvserver.core.worker.resend_buffer import ResendBuffer
from kvserver.errors import JobEnded, KVStoreError, ServerLost, WorkerLost
from kvserver.updates import TorchUpdates
from kvserver.wire.compression import checked_compression
from kvserver.wire.data import Op, Want
from kvserver.wire.keys import ANY_ROWS, Intent, Spec
from kvserver.wire.pages import Columns
from kvserver.wire.records import unpack_record
from kvserver.wire.replicas import ReplicaSet
from kvserver.wire.tables import SEED, Hashing, buckets_of, pack_rows, unpack_rows
from kvserver.wire.update_rules import Quorum, Rule
from tests.core.churn import Churn
from tests.core.failing_servers import FAULTS, FailingServers, FailingServersAndConnections
from tests.core.scripts import Workload, barrier, each_seed, init, submit
from tests.core.simulator import Simulator
from tests.core.test_simulated_clients import add_client, read, train

SEEDS = range(int(os.environ.get("SIMULATOR_SEEDS", "150")) // 6)
WIDTH, HEIGHT = 4, 40_000


def failing(seed, hosts, span=150, **options):
    choose = random.Random(f"servers/{seed}")
    replicas, careful = choose.choice([1, 2, 2, 2]), choose.random() < 0.8
    kind = FailingServersAndConnections if choose.random() < 0.3 else FailingServers
    simulator = kind(seed, hosts, choose.randint(2, 4), replicas, careful, **options)
    simulator.plan(choose.choices(FAULTS, k=choose.randint(2, 6)), choose.choice([span // 5, span, span]))
    return simulator


def survivors(simulator, outcomes):
    """What the workers returned. Only reckless faults may end the job, and then as a `ServerLost`."""
    errors = [one for one in outcomes if isinstance(one, KVStoreError)]
    assert not errors or (not simulator._careful and all(type(one) is ServerLost for one in errors)), (
        f"the job has failed after {simulator.strikes}: {errors[0]!r}"
    )
    return [] if errors else outcomes


def sums(seed):
    choose = random.Random(seed)
    hosts = choose.choices("abc", k=choose.randint(1, 3))
    workload = Workload(seed, len(hosts), sizes=(1, 3, 200, 4097, 9000, 20_000))
    simulator = failing(seed, hosts)
    survivors(simulator, simulator.run(workload.script))
    return simulator


def table_push(key, rule, ids, value):
    pushes = {}
    for piece in key.pieces:
        if key.spec.hashed:
            own = ids[(buckets_of(ids) >= piece.offset) & (buckets_of(ids) < piece.offset + piece.hi)]
        else:
            own = (
                ids[(ids >= piece.offset // WIDTH) & (ids < (piece.offset + piece.hi) // WIDTH)]
                - piece.offset // WIDTH
            )
        rows = np.full((own.size, WIDTH), value, np.float32)
        pushes[piece] = pack_rows(own, rows, np.ones(own.size, np.uint8) if key.spec.hashed else None)
    return Operation(key, 0, Op.SUM, payloads=Payloads(Want.TOUCHED_ROWS, pushes), rule=rule.pack())


def training(seed, worker):
    """Optimizers, compression and tables, all of whose state shows in the bytes that it returns."""
    choose, own = random.Random(seed), np.random.default_rng([seed, worker.rank])
    codec = choose.choice([None, {"type": "1bit"}, {"type": "qbit", "bits": 4}, {"type": "topk", "k": 64}])
    rules = [
        Rule(choose.choice(["", "ftrl"]), {}, checked_compression(codec), pulls_changes=True)
        for _ in range(2)
    ]
    keys, residuals, seen = (yield from init(worker, [50, 20_000])), Residuals(), []
    hashing = Hashing(seed, 1.0, choose.randint(1, 2), choose.choice([0, 30]), choose.choice([0, 2]))
    spec, first = choose.choice(
        [
            (Spec("t", "float32", (ANY_ROWS, WIDTH), True), hashing.pack()),
            (Spec("t", "float32", (HEIGHT, WIDTH), True), SEED.pack(seed, 0.0)),
        ]
    )
    yield worker.declare((), Intent.INIT, [spec], {"t": first}, whole=spec.hashed)
    table, outs = worker.keys[()]["t"], [np.full(key.size, -key.spec.name, np.float32) for key in keys]
    for step in range(5):
        if step == 2 and seed % 3 == 0:
            residuals.drop()
        pushes = [
            table_push(table, Rule("rowwise_adagrad"), np.unique(own.integers(0, 40, 20)) * 999, own.normal())
        ]
        answers = pushes[0].payloads.answers
        for key, rule, out in zip(keys, rules, outs, strict=True):
            source = own.standard_normal(key.size, np.float32)
            pushes.append(
                push := Operation(key, choose.randint(-1, 1), Op.MEAN, 1, source, out, rule=rule.pack())
            )
            push.encoder = residuals.encoder(key, rule.compression, True) if codec else None
            push.adds = rule.returns_changes
        yield submit(worker, *pushes)
        rows = [unpack_rows(answers[piece], np.dtype(np.float32), WIDTH, None)[1] for piece in table.pieces]
        seen.append(b"".join(one.tobytes() for one in (*rows, *outs)))
        if choose.random() < 0.3:
            yield from barrier(worker)
    return seen


def deterministic(seed):
    hosts, script = "ab"[: 1 + seed % 2], functools.partial(training, seed)
    simulator = failing(seed, hosts, deterministic=True)
    calm = Simulator(seed, hosts, 1, deterministic=True).run(script)
    assert survivors(simulator, simulator.run(script)) in (calm, []), "other bits"
    return simulator


def asynchronous(seed):
    def script(worker):
        keys, digit = (yield from init(worker, [7, 20_000])), 8**worker.rank
        for step in range(1, 5):
            for key in keys:
                values = np.full(key.size, digit, np.float32)
                yield submit(
                    worker, Operation(key, 0, Op.SUM, source=values, target=values if step % 2 else None)
                )
                own = (values + key.spec.name) // digit % 8
                assert not step % 2 or (own == step).all(), "a push is lost, or counts twice"
                values[:] = np.nan
        yield from barrier(worker)
        for key in keys:
            yield submit(worker, Operation(key, 0, target=(values := np.empty(key.size, np.float32))))
            assert (values + key.spec.name == 4 * (1 + 8)).all(), "a push is lost, or counts twice"
        return True

    simulator = failing(seed, "ab", asynchronous=True, max_staleness=[None, 1][seed % 2])
    survivors(simulator, simulator.run(script))
    return simulator


def elastic(seed):
    def simulate(seed, hosts, servers, **options):
        return failing(seed, hosts, **options)

    churn = Churn(seed, simulate)

    def is_excused(error):
        # A newcomer that has not yet entered may be dropped with the coordinator.
        restarted = {"kill coordinator", "leave"} & set(churn.simulator.strikes)
        entering = restarted and (
            "before this process had joined" in str(error) or "was entering" in str(error)
        )
        return entering or (not churn.simulator._careful and isinstance(error, ServerLost | WorkerLost))

    churn.run(is_excused)
    return churn.simulator


def quorum(seed):
    """Each push has a digit of its own. The last round needs everyone, so by then all late ones count."""

    def script(worker):
        (key,), out = (yield from init(worker, [9000])), np.empty(9000, np.float32)
        for round in range(4):
            rule = Rule("sgd", {"lr": 1.0}, quorum=Quorum(2, 0.002) if round < 3 else None).pack()
            source = np.full(key.size, -(4.0 ** (round * 3 + worker.rank)), np.float32)
            out = source if seed % 2 else out
            yield submit(worker, Operation(key, 0, Op.SUM, source=source, target=out, rule=rule))
        digits = out.astype(np.int64)
        assert not (digits & int("10" * 12, 2)).any(), "a push counts twice"
        assert (digits == int("01" * 12, 2)).all(), "a push is lost"
        return out.tobytes()

    simulator = failing(seed, "abc", elastic=(3, 3))
    assert len(set(survivors(simulator, simulator.run(script)))) <= 1, "the workers differ"
    return simulator


def with_clients(seed):
    simulator, seen = failing(seed, "ab"), []

    def script(worker):
        if not worker.is_client:
            return (yield from train(worker, seen, 20_000))
        for _ in range(12):
            least = max(seen, default=0)
            assert ((yield from read(worker, 20_000)) or 0) >= least, "an old round"

    add_client(simulator)
    *workers, client = simulator.run(script)
    may_be_dropped = not simulator._careful or {"kill coordinator", "leave"} & set(simulator.strikes)
    assert not survivors(simulator, workers) or isinstance(client, JobEnded | None) or may_be_dropped, client
    return simulator


JOBS = [sums, deterministic, asynchronous, elastic, quorum, with_clients]


@pytest.mark.parametrize("job", JOBS)
def test_the_job_goes_on_with_the_right_numbers(job):
    assert {strike for one in each_seed(job, SEEDS) for strike in one.strikes} == set(FAULTS)


def test_a_server_that_has_only_just_joined_takes_no_key_down_with_the_coordinator():
    simulator, seen = FailingServers(0, "ab", 2), []

    def script(worker):
        while "server 2" not in simulator.frozen or simulator._queues["server 2", "coordinator", "control"]:
            yield None
        return (yield from train(worker, seen, 100_000))

    simulator.run(script, until=lambda: all(worker.start for worker in simulator.workers))
    simulator._add_server("server 2", Shard(TorchUpdates()), "server host 2")
    simulator.frozen.add("server 2")
    backup = simulator.machines["server 1"].backup
    simulator.run(
        script, until=lambda: any(type(unpack_record(one)) is ReplicaSet for one in backup._log.values())
    )
    simulator._lose_coordinator()
    simulator._queues["coordinator", "server 2", "control"].clear()
    simulator.frozen.remove("server 2")
    assert simulator.run(script) == ["trained"] * 2


def _shows_a_round_at_once(self):
    while self.waiting:
        self.waiting.popleft().action()


def _repeats_nothing(self, rewind=ResendBuffer.rewind):
    asked = rewind(self)
    self.to_repeat.clear()
    return asked


def _forgets_residuals(self, columns, freeze=Contents.freeze):
    return freeze(self, columns & Columns.SAVED)


@pytest.mark.parametrize(
    ("owner", "name", "bug", "job"),
    [
        (log.SegmentLog, "advance", _shows_a_round_at_once, asynchronous),
        (ResendBuffer, "rewind", _repeats_nothing, sums),
        (Contents, "freeze", _forgets_residuals, deterministic),
        (Rounds, "load", lambda self, facts: None, sums),
        (roles.Roles, "leads", lambda self, number: True, sums),
        (RecentAnswers, "note_received", lambda self, message: None, elastic),
        (late_pushes, "restart_round", lambda contents, one: None, quorum),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_simulator_notices_a_planted_bug(monkeypatch, owner, name, bug, job):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises((AssertionError, KVStoreError)):
        list(map(job, range(300)))
