"""A test that takes `kv` runs on both workers of one long-lived job, which also has a Gloo process group.

Most tests take less time than a job takes to start, so the job is replaced only after a failure.
"""

import contextlib
import datetime
import functools
import multiprocessing.connection
import os
import tempfile
import traceback
from pathlib import Path

import pytest
import torch

import kvstore.training.optimizer  # Before the fork, so that a new job need not load it again.
from kvstore.store import factory
from kvstore.training.exchange.parameters import groups
from tests.jobs import FORK, Job

WORKERS = 2
WAIT_S = 60
TEST_S = 200
SHARED_MEMORY, ENCRYPTED_TCP = "shared memory", "encrypted TCP"
over_both_transports = pytest.mark.parametrize("kv", [SHARED_MEMORY, ENCRYPTED_TCP], indirect=True)


def _serve(pipe, rendezvous, transport, workers):
    if transport == ENCRYPTED_TCP:
        factory.host_id = lambda: f"host of {os.getpid()}"
    # Layer by layer, as across a network. Otherwise each of these small models would travel in one call.
    groups.ONE_HOST_GROUP_BYTES = groups.SMALL_BYTES
    kv = kvstore.create(timeout=WAIT_S)
    timeout = datetime.timedelta(seconds=WAIT_S)
    torch.distributed.init_process_group("gloo", rendezvous.as_uri(), timeout, workers, kv.rank)
    while True:
        test, arguments = pipe.recv()
        try:
            test(kv=kv, **arguments)
            kv.wait()  # Or its last gradients would travel during the next test.
        except BaseException:
            pipe.send(f"on rank {kv.rank}:\n{traceback.format_exc()}")
        else:
            pipe.send(None)


class SharedJob(contextlib.ExitStack):
    def __init__(self, transport, workers=WORKERS):
        super().__init__()
        self._transport, self._workers = transport, workers
        self._pipes = []

    def run(self, test, arguments):
        try:
            if not self._pipes:
                self._start()
            for pipe in self._pipes:
                pipe.send((test, arguments))
            running = set(self._pipes)
            while running:
                ready = multiprocessing.connection.wait(running, TEST_S)
                assert ready, "a worker hangs"
                for pipe in ready:
                    running.remove(pipe)
                    if failure := pipe.recv():
                        pytest.fail(failure, pytrace=False)
        except BaseException:
            self._pipes = []
            self.close()
            raise

    def _start(self):
        rendezvous = Path(self.enter_context(tempfile.TemporaryDirectory())) / "gloo"
        job = self.enter_context(Job(self._workers, servers=2))
        for rank in range(self._workers):
            ours, theirs = FORK.Pipe()
            job.spawn(
                functools.partial(_serve, theirs, rendezvous, self._transport, self._workers),
                rank,
                GLOO_SOCKET_IFNAME="lo",
            )
            theirs.close()
            self._pipes.append(self.enter_context(ours))


@pytest.fixture(scope="package")
def shared_jobs():
    with SharedJob(SHARED_MEMORY) as near, SharedJob(ENCRYPTED_TCP) as far:
        yield {SHARED_MEMORY: near, ENCRYPTED_TCP: far}


@pytest.fixture
def kv(request, shared_jobs):
    return shared_jobs[getattr(request, "param", SHARED_MEMORY)]


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not isinstance(job := pyfuncitem.funcargs.get("kv"), SharedJob):
        return None
    arguments = pyfuncitem.callspec.params if hasattr(pyfuncitem, "callspec") else {}
    job.run(pyfuncitem.function, {name: value for name, value in arguments.items() if name != "kv"})
    return True
