"""Real servers that die, freeze, join and leave during a job, and a coordinator that is started again."""

import contextlib
import hashlib
import itertools
import os
import random
import signal
import time

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import kvserver.cli
import kvstore
from kvserver.core.worker.worker import Worker
from kvserver.observe.display import status_text
from kvserver.observe.metrics import Metrics
from kvserver.transport.address import LOOPBACK, Address
from kvserver.wire.update_rules import Quorum
from kvstore.ops.stored.scans import Scan
from kvstore.store import lowlevel
from tests.jobs import FORK, HEARTBEAT_S, PATIENCE_S, SOCKETS_ONLY, Job, eventually, successes
from tests.proxy import connections, reset_own

REPLICAS = ("--replicas=2",)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = kvstore.Embedding(None, 8, max_rows=300_000, expire_after_steps=5)
        self.items = kvstore.Embedding(40_000, 8)
        self.layers = nn.Sequential(nn.Linear(16, 600), nn.Tanh(), nn.Linear(600, 900), nn.Linear(900, 1))

    def forward(self, ids):
        return self.layers(torch.cat([self.users(ids * 7919), self.items(ids)], dim=1))


class Training:
    """Adam on the servers, compressed gradients and two tables. It trains until it is told to stop."""

    def __init__(self):
        self.step, self.last = FORK.Value("i", 0), FORK.Value("i", 10**9)

    def __call__(self, kv):
        """Returns a digest of the weights at each step."""
        torch.manual_seed(0)
        model = kvstore.DistributedDataParallel(Model())
        kv.set_gradient_compression({"type": "qbit", "bits": 8})
        optimizers = [
            kvstore.DistributedOptimizer(torch.optim.Adam(model.parameters()), model, update_on_kvstore=True),
            kvstore.TableOptimizer(model, "rowwise_adagrad"),
        ]
        generator, digests = torch.Generator().manual_seed(kv.rank), []
        while kv.broadcast_object(len(digests) < self.last.value):
            optimizers[0].zero_grad()
            outputs = model(torch.randint(100, (16,), generator=generator) * 400)
            (outputs - 1).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
            digests.append(hashlib.sha256(outputs.detach().numpy().tobytes()).hexdigest())
            self.step.value = len(digests)
        return digests

    def go_on(self):
        wanted = self.step.value + 2
        eventually(lambda: self.step.value >= wanted or self._check_workers(), "further steps")
        time.sleep(random.uniform(0, 0.05))

    def _check_workers(self):
        successes([worker.outcome() for worker in self.workers if not worker.process.is_alive()])


def settled(job, servers):
    def is_settled():
        with contextlib.suppress(kvstore.KVStoreError):
            status = job.status()
            is_whole = len(status["servers"]) == servers and all(
                row["stored_bytes"] for row in status["servers"]
            )
            return is_whole and not (status["moving_bytes"] or status["unprotected_bytes"]) and status

    return eventually(is_settled, f"{servers} servers with all keys in their places")


def disturbed(disturb, servers, env=None, **job_options):
    """Run `disturb(job, training)` beside a deterministic job, which must get the bits of one without it."""
    training = Training()
    with Job(2, servers, **job_options) as job:
        workers = training.workers = job.start(
            training, env, deterministic=True, heartbeat_timeout=HEARTBEAT_S
        )
        training.go_on()
        disturb(job, training)
        training.go_on()
        training.last.value = 0
        digests = successes([worker.outcome() for worker in workers])
        assert job.servers.processes[-1].wait() == 0
    training.last.value = len(digests[0])
    with Job(2, servers, own_flags=job_options.get("own_flags", ())) as job:
        assert digests == successes([worker.outcome() for worker in job.start(training, deterministic=True)])


@pytest.mark.parametrize("env", [{}, SOCKETS_ONLY])
def test_each_server_in_turn_is_killed_at_a_random_moment_and_the_bits_stay(env):
    def disturb(job, training):
        for index, server in enumerate(list(job.servers.processes)):
            server.kill()
            server.wait()
            if index:
                training.go_on()
            job.servers.add() if index else job.servers.restart_coordinator()
            training.go_on()
            status = settled(job, 3)
        assert (status["failovers"], [row["index"] for row in status["servers"]]) == (3, [0, 1, 2])
        assert sum(row["copied_bytes"] - row["stored_bytes"] for row in status["servers"]) == 0
        text = status_text(status)
        assert all(words in text for words in ("2 replicas", "3 failovers", "copies"))
        with contextlib.closing(Metrics(Address(LOOPBACK, 0))) as metrics:
            metrics.update(0, 0, status)
            figures = {sample.name: sample.value for family in metrics.collect() for sample in family.samples}
        assert (figures["kvserver_job_failovers_total"], figures["kvserver_job_unprotected_bytes"]) == (3, 0)

    disturbed(disturb, 3, env, flags=REPLICAS)


def test_a_frozen_server_that_wakes_changes_nothing():
    def disturb(job, training):
        frozen = job.servers.processes[1]
        frozen.send_signal(signal.SIGSTOP)
        settled(job, 2)
        frozen.send_signal(signal.SIGCONT)
        assert frozen.wait() == 1

    disturbed(disturb, 3, flags=REPLICAS)


def test_connections_between_servers_are_reset_and_their_copies_stay_right():
    port, resets = FORK.Value("i", 0), FORK.Value("i", 0)

    def reset_data_connections(*_):
        resets.value += sum(
            reset_own(one) for one in connections() if port.value not in (one.laddr.port, one.raddr.port)
        )

    def disturb(job, training):
        port.value = Address.parse(job.servers.address).port
        for server in job.servers.processes:
            resets.value = 0
            server.send_signal(signal.SIGURG)
            eventually(lambda: resets.value > 2, "resets beyond those of the two workers")
            training.go_on()
        assert settled(job, 2)["failovers"] == 0
        job.servers.processes[0].kill()
        job.servers.processes[0].wait()
        job.servers.restart_coordinator()

    before = signal.signal(signal.SIGURG, reset_data_connections)  # The servers inherit it.
    try:
        disturbed(disturb, 2, SOCKETS_ONLY, flags=REPLICAS)
    finally:
        signal.signal(signal.SIGURG, before)


def test_servers_with_shards_are_lost_and_replaced_whole():
    def disturb(job, training):
        job.servers.processes[1].kill()
        job.servers.add()
        eventually(lambda: job.status()["failovers"], "the failover")
        assert [row["shards"] for row in settled(job, 2)["servers"]] == [2, 2]

    disturbed(disturb, 2, flags=REPLICAS, own_flags=["--shards=2"])


def test_with_one_replica_servers_join_and_hand_over():
    def disturb(job, training):
        job.servers.add()
        shares = [row["stored_bytes"] for row in settled(job, 3)["servers"]]
        assert min(shares) > max(shares) / 4
        job.servers.processes[1].send_signal(signal.SIGTERM)
        assert job.servers.processes[1].wait() == 0
        assert [row["index"] for row in settled(job, 2)["servers"]] == [0, 2]

    disturbed(disturb, 2)


def test_with_replicas_the_coordinators_server_hands_over_too():
    def disturb(job, training):
        job.servers.processes[0].send_signal(signal.SIGTERM)
        assert job.servers.processes[0].wait() == 0
        job.servers.restart_coordinator()
        assert settled(job, 2)["failovers"] == 0

    disturbed(disturb, 2, flags=REPLICAS)


def summing(job, strike, **options):
    """What each worker raised in an endless job, after `strike()`."""
    running = FORK.Event()

    def body(kv):
        kv.init("w", np.zeros(1_000_000, np.float32))
        while True:
            assert (kv.pushpull("w", np.ones(1_000_000, np.float32)) == 2).all()
            running.set()
            kv.barrier()

    workers = job.start(body, **options)
    assert running.wait(PATIENCE_S)
    strike()
    errors = [worker.outcome() for worker in workers]
    assert [type(error) for error in errors] == [kvstore.ServerLost] * 2, errors
    return str(errors[0])


def test_losing_both_copies_is_an_error_that_says_so():
    def strike():
        for number, server in itertools.product((signal.SIGSTOP, signal.SIGKILL), job.servers.processes[1:]):
            server.send_signal(number)

    with Job(2, 3, flags=REPLICAS) as job:
        assert "All copies of key 'w' are lost" in summing(job, strike)


def test_a_coordinator_that_is_not_started_again_ends_the_job():
    with Job(2, 2, flags=[*REPLICAS, "--restart-wait=1"]) as job:
        assert "was not started again within 1 s" in summing(job, job.servers.processes[0].kill)
        assert job.servers.processes[1].wait() == 1


def kill_and_await_failover(kv, job, index):
    if kv.is_main:
        os.kill(job.servers.processes[index].pid, signal.SIGKILL)
        eventually(lambda: job.status()["failovers"], "the failover")


def test_a_save_and_an_export_begin_again_when_their_table_moves(tmp_path, monkeypatch):
    ids, pages = torch.arange(5000) * 104_729, Scan.pages

    def body(kv):
        def interrupted(scan):
            monkeypatch.setattr(Scan, "pages", pages)
            for page in pages(scan):
                yield page
                if not job.status()["failovers"]:
                    kill_and_await_failover(kv, job, 2)

        table = kvstore.Embedding(None, 4, std=0)
        optimizer = kvstore.TableOptimizer(table, "sgd", lr=1)
        table(ids).sum().backward()
        optimizer.step()
        monkeypatch.setattr(Scan, "pages", interrupted)
        if saves:
            kv.save_checkpoint(tmp_path / "run")
            kv.load_checkpoint(tmp_path / "run")
        table.export(tmp_path / "rows")
        return job.status()["failovers"]

    for saves in (True, False):  # noqa: B007
        with Job(1, 3, flags=REPLICAS) as job:
            assert successes([worker.outcome() for worker in job.start(body)]) == [1]
        exported = load_file(tmp_path / "rows")
        assert exported["ids"].sort().values.equal(ids)
        assert exported["rows"].eq(-1).all()


def test_published_models_and_clients_outlive_a_server_and_models_the_coordinator():
    ready, restarted = FORK.Event(), FORK.Event()
    versions = [{"w": torch.arange(400_000.0).index_fill(0, torch.tensor([9]), one)} for one in range(3)]

    def body(kv):
        kv.init("key", torch.ones(400_000))
        with kvstore.connect(kv.address) as client:
            client.publish("model", versions[0])
            client.publish("model", versions[1])
            kill_and_await_failover(kv, job, 1)
            assert client.pull("key").eq(1).all()
            assert kv.fetch("model")[1]["w"].equal(versions[1]["w"])
        settled(job, 2)
        ready.set()
        assert restarted.wait(PATIENCE_S)
        assert kv.publish("model", versions[2]) == 3
        with kvstore.connect(kv.address) as client:
            assert client.keys() == ["key", "model"]
            assert client.fetch("model")[1]["w"].equal(versions[2]["w"])

    with Job(1, 3, flags=REPLICAS) as job:
        [worker] = job.start(body)
        eventually(lambda: ready.is_set() or not worker.process.is_alive(), "the first part")
        job.servers.processes[0].kill()
        job.servers.processes[0].wait()
        job.servers.restart_coordinator()
        restarted.set()
        successes([worker.outcome()])


@pytest.mark.parametrize(("replicas", "number"), [(1, signal.SIGTERM), (2, signal.SIGKILL)])
def test_a_late_push_counts_everywhere_though_a_server_goes_before_the_next_round(replicas, number):
    closed, has_pushed, has_gone = FORK.Event(), FORK.Barrier(4), FORK.Event()

    def body(kv):
        kv.init("w", np.zeros(600_000, np.float32))
        kv.set_optimizer("sgd", lr=1)
        lowlevel.set_rule(kv, quorum=Quorum(2, 0.01))
        assert kv.rank < 2 or closed.wait(PATIENCE_S)
        assert (kv.pushpull("w", np.full(600_000, -1, np.float32)) == 2).all()
        closed.set()
        has_pushed.wait(PATIENCE_S)
        assert has_gone.wait(PATIENCE_S)
        lowlevel.set_rule(kv, quorum=None)
        return np.unique(kv.pushpull("w", np.full(600_000, -1, np.float32))).tolist()

    with Job(3, 3, workers_min=3, flags=[f"--replicas={replicas}"]) as job:
        workers = job.start(body)
        has_pushed.wait(PATIENCE_S)
        job.servers.processes[1].send_signal(number)
        job.servers.processes[1].wait()
        has_gone.set()
        assert successes([worker.outcome() for worker in workers]) == [[6]] * 3


def test_a_table_that_does_not_fit_again_goes_on_without_a_copy(monkeypatch):
    is_full = FORK.Event()
    monkeypatch.setattr("kvserver.server.spare_bytes", lambda _: 0 if is_full.is_set() else 2**40)

    def body(kv):
        ids = torch.arange(3000)
        kv.init_table("t", (None, 4))
        kv.push("t", kvstore.Rows(ids, torch.ones(3000, 4)))
        kv.num_rows("t")
        is_full.set()
        kill_and_await_failover(kv, job, 1)
        eventually(lambda: not job.status()["moving_bytes"], "the end of the repair")
        assert job.status()["unprotected_bytes"]
        assert kv.read_rows("t", ids).eq(1).all()

    with Job(1, 3, flags=REPLICAS) as job:
        successes([worker.outcome() for worker in job.start(body)])


def test_workers_leave_with_pushes_that_the_others_never_make():
    def body(kv):
        kv.init([0, 1], [np.zeros(3), np.zeros(3)])
        kv.barrier()
        kv.push(kv.rank, np.ones(3))

    with Job(2, 2, flags=REPLICAS) as job:
        successes([worker.outcome() for worker in job.start(body)])
        assert job.exit_codes() == [0, 0]


def test_a_publish_that_loses_its_coordinator_makes_one_version(monkeypatch):
    writing = FORK.Event()
    submit = Worker.submit

    def submit_once_it_is_dead(self, *arguments, **options):
        if not writing.is_set():
            os.kill(job.servers.processes[0].pid, signal.SIGKILL)
            writing.set()
        submit(self, *arguments, **options)

    def body(kv):
        monkeypatch.setattr(Worker, "submit", submit_once_it_is_dead)
        assert kv.publish("model", {"w": torch.ones(400_000)}) == 1

    with Job(1, 2, flags=REPLICAS) as job:
        [worker] = job.start(body)
        assert writing.wait(PATIENCE_S)
        job.servers.processes[0].wait()
        job.servers.restart_coordinator()
        successes([worker.outcome()])


def test_copies_count_towards_the_memory_limit():
    def body(kv):
        kv.init("small", np.zeros(10, np.float32))
        with pytest.raises(kvstore.KVStoreError, match="for values, copies, running totals"):
            kv.init_table("large", (1_000_000, 40))
        kv.init_table("half", (500_000, 40), std=0)

    with Job(1, 2, flags=REPLICAS, own_flags=["--max-memory=500M"]) as job:
        successes([worker.outcome() for worker in job.start(body)])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("serve --workers=1 --replicas=2", "needs at least --servers 2"),
        ("launch --replicas=2 -- true", "needs at least --servers 2"),
        ("serve --workers=1 --servers=3 --replicas=3", "from 1 to 2"),
        ("serve --join=127.0.0.1:1 --replicas=2", "belong to the coordinator"),
        (
            "serve --workers=1 --servers=2 --replicas=2 --updater=a:b",
            "an updater cannot be used with replicas",
        ),
        ("serve --workers=1 --restart-wait=5", "needs --replicas 2"),
    ],
)
def test_flags_that_do_not_go_with_replicas_are_refused(arguments, cause, capsys):
    with pytest.raises(SystemExit):
        kvserver.cli.main(arguments.split())
    assert cause in capsys.readouterr().err
