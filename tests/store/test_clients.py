"""Clients of a running job."""

import io
import json
import logging
import os
import signal
from contextlib import redirect_stderr, redirect_stdout
from subprocess import CompletedProcess

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import kvstore
from kvserver.core.worker.operations import Call, Operation
from kvserver.wire.data import Op
from kvstore.cli import main
from tests.jobs import FORK, PATIENCE_S, Job, eventually, successes

SIZE = 600_000


class Training(Job):
    """In step n, all values of "w" and of the table's first and last row are -n."""

    def __init__(self, pause_s=0.0, **options):
        super().__init__(2, servers=2, **options)
        self._pause_s = pause_s
        self.begun, self._stop = FORK.Event(), FORK.Event()
        self._team = self.start(self._train)
        assert self.begun.wait(PATIENCE_S)

    def _train(self, kv):
        kv.init("w", torch.zeros(SIZE))
        kv.scope("tables").init_table("rows", (SIZE // 4, 4), std=0)
        rows = torch.sparse_coo_tensor([[0, SIZE // 4 - 1]], torch.ones(2, 4), check_invariants=True)
        for store in (kv, kv.scope("tables")):
            store.set_optimizer("sgd", lr=0.5)
        kv.scope("hidden", checkpoint=False).init("scratch", torch.zeros(1))
        while not any(kv.all_gather_object(self._stop.wait(self._pause_s))):
            kv.scope("tables").push("rows", rows)
            kv.pushpull("w", torch.ones(SIZE))
            self.begun.set()

    def client(self, body, token=None):
        def main():
            with kvstore.connect(token=token, timeout=PATIENCE_S / 2) as kv:
                return body(kv)

        return self.spawn(main, 0)

    def finish(self):
        self._stop.set()
        successes([worker.outcome() for worker in self._team])
        assert self.exit_codes() == [0, 0]


def read_rounds(kv):
    seen = set()
    while len(seen) < 10:
        weights = kv.pull("w")
        rows = kv.scope("tables").row_sparse_pull("rows", row_ids=[0, SIZE // 4 - 1]).values()
        assert (weights.min(), rows.min()) == (weights.max(), rows.max()), "a mix of rounds"
        assert weights[0] <= min(seen, default=0)
        seen.add(weights[0].item())


@pytest.mark.parametrize("options", [{}, {"workers_min": 1}], ids=["fixed", "elastic"])
def test_clients_read_closed_rounds_and_may_freeze_die_or_raise(options):
    def stopped_by(number):
        def body(kv):
            kv.pull("w", async_op=True)
            os.kill(os.getpid(), number)

        return body

    with Training(**options) as job:
        frozen, killed = job.client(stopped_by(signal.SIGSTOP)), job.client(stopped_by(signal.SIGKILL))
        raising = job.client(lambda kv: kv.pull("typo"))
        successes([client.outcome() for client in [job.client(read_rounds), job.client(read_rounds)]])
        assert killed.outcome() is None
        assert str(raising.outcome()) == "key 'typo' does not exist, or has no value yet."
        eventually(lambda: job.status()["clients"] <= 1, "only the frozen client is left")
        job.finish()
        frozen.kill()


def test_a_client_cannot_take_a_key_from_the_job_and_is_told_when_that_ends():
    refused = FORK.Event()

    def body(kv):
        with pytest.raises(kvstore.KVStoreError, match="in use by the running job"):
            kv.delete("w")
        assert (kv.keys(), kv.pull(["w"], [np.empty(SIZE, np.float32)])[0].shape) == (["w"], (SIZE,))
        refused.set()
        kv.fetch("never", newer_than=0)

    with Training() as job:
        client = job.client(body)
        assert refused.wait(PATIENCE_S), client.outcome()
        job.finish()
        assert isinstance(client.outcome(), kvstore.JobEnded)


def test_the_read_only_token_changes_nothing(site):
    def read(kv):
        assert kv.fetch("policy")[0] == 1
        for change in (lambda: kv.publish("policy", {}), lambda: kv.delete("policy")):
            with pytest.raises(kvstore.AuthError, match="read-only"):
                change()
        with pytest.raises(kvstore.AuthError, match="cannot join a job"):
            kvstore.create(token=token)
        read_rounds(kv)
        # What a changed library could send.
        with kv._engine.core() as worker:
            push = Operation(worker.keys[()]["w"], 0, Op.WRITE, source=np.ones(SIZE, np.float32))
            worker.submit(call := Call(()), [push], advance_round=False)
        with pytest.raises(kvstore.ServerLost, match="a message that it refused"):
            kv._engine.wait(call)

    with Training() as job:
        token = site.run("read-only-token", env={"KV_TOKEN": job.servers.token}).stdout
        assert token.strip() == kvstore.read_only_token(job.servers.token)
        assert job.client(lambda kv: kv.publish("policy", {"w": torch.ones(2)})).outcome() == 1
        successes([job.client(read, token).outcome()])
        successes([job.client(read_rounds).outcome()])
        other = job.client(read, kvstore.read_only_token("another"))
        assert isinstance(other.outcome(), kvstore.AuthError)
        job.finish()


def test_ls_and_export(site, tmp_path):
    state = {"a.weight": torch.rand(2, 3).bfloat16(), "mask": torch.tensor([True]), "steps": torch.tensor(3)}

    def run(*arguments):
        def command():
            logging.root.handlers.clear()  # They are pytest's, and the command would add none of its own.
            with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
                try:
                    status = main(list(map(str, arguments)))
                except SystemExit as refusal:
                    status = refusal.code
            return CompletedProcess(arguments, status, out.getvalue(), err.getvalue())

        return site.spawn(command, **job.servers.env(0)).outcome()

    with Training(pause_s=0.3) as job:
        successes([job.client(lambda kv: kv.publish("po\x1blicy", state)).outcome()])
        assert [line.split(maxsplit=3) for line in run("ls").stdout.splitlines()[1:]] == [
            ["w", "2.4", "MB", "float32 [600000]"],
            ["tables/rows", "2.4", "MB", "a table of float32 [150000, 4]"],
            ["po\\x1blicy", "4.3", "kB", "a published model, version 1"],
        ]
        assert json.loads(run("ls", "--json").stdout.splitlines()[1])["scope"] == ["tables"]
        assert run("export", tmp_path / "model.safetensors", "po\x1blicy").stdout.startswith(
            "wrote 3 tensors"
        )
        torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), state, rtol=0, atol=0)
        assert not run("export", tmp_path / "all.safetensors").returncode
        everything = load_file(tmp_path / "all.safetensors")
        assert everything.keys() == {"w", "tables/rows", *(f"po\x1blicy.{name}" for name in state)}
        assert everything["w"].min() == everything["w"].max() < 0
        assert "has no key 'typo'" in run("export", tmp_path / "none.safetensors", "typo").stderr
        assert "comes first" in run("export", tmp_path / "policy").stderr
        assert sorted(os.listdir(tmp_path)) == ["all.safetensors", "model.safetensors"]
        job.finish()
