"""A signal is never lost, however early it comes."""

import os
import signal

import numpy as np
import pytest

from kvserver.observe.status import fetch_status
from kvserver.server import Server
from kvserver.transport.address import Address
from kvserver.transport.event_loop import EventLoop
from tests.jobs import FORK, PATIENCE_S, Job, eventually, successes


def signal_before_the_loop_runs(monkeypatch, number, when=None):
    """A server with replicas spends seconds there, importing torch."""
    join = Server._join

    def join_late(server):
        assert when is None or when.wait(PATIENCE_S)
        os.kill(os.getpid(), number)
        join(server)

    monkeypatch.setattr(Server, "_join", join_late)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
def test_a_server_stops_just_after_it_has_printed_its_address(number, monkeypatch):
    with Job(1, 1, flags=["--servers=2", "--replicas=2"]) as job:
        signal_before_the_loop_runs(monkeypatch, number)
        assert job.servers.add().wait() == 1
        assert job.status()["state"] == "forming"
    with Job(1, 1, flags=["--servers=2", "--replicas=2"]) as job:
        assert job.exit_codes() == [1]


def test_sigterm_to_a_coordinator_that_has_only_just_taken_over_leaves_the_job_to_the_next(monkeypatch):
    running, taken_over, restarted = FORK.Event(), FORK.Event(), FORK.Event()

    def body(kv):
        kv.init("w", np.ones(200_000))
        running.set()
        assert restarted.wait(PATIENCE_S)
        kv.barrier()
        assert (kv.pull("w") == 1).all()

    with Job(1, 2, flags=["--replicas=2"]) as job:
        [worker] = job.start(body)
        assert running.wait(PATIENCE_S)
        job.servers.processes[0].kill()
        job.servers.processes[0].wait()
        with monkeypatch.context() as patch:
            signal_before_the_loop_runs(patch, signal.SIGTERM, taken_over)
            second = job.servers.restart_coordinator()
        eventually(lambda: job.status()["state"] == "running", "the takeover")
        taken_over.set()
        assert second.wait() == 1
        job.servers.restart_coordinator()
        restarted.set()
        successes([worker.outcome()])


def test_ctrl_c_ends_a_watch_that_has_not_yet_begun(monkeypatch):
    run = EventLoop.run

    def run_late(loop, until):
        os.kill(os.getpid(), signal.SIGINT)
        run(loop, until)

    def watch():
        monkeypatch.setattr(EventLoop, "run", run_late)
        with pytest.raises(KeyboardInterrupt):
            fetch_status(Address.parse(job.servers.address), job.servers.token, show=lambda status: None)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        return True

    with Job() as job:
        assert job.spawn(watch, 0).outcome() is True
