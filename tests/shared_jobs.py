"""A test that takes `kv` runs on every worker of several kinds of job, each time in a scope of its own.

Most take milliseconds, so a module's tests share their jobs. One is replaced only after a failure.
"""

import contextlib

import pytest

import kvstore
from tests.jobs import FORK, PATIENCE_S, SOCKETS_ONLY, Job, successes

JOBS = {
    "local": None,
    "1-server": {"workers": 2, "servers": 1},
    "2-servers-sockets": {"workers": 3, "servers": 2, "env": SOCKETS_ONLY},
    "3-servers": {"workers": 2, "servers": 3},
    "deterministic": {"workers": 3, "servers": 1, "deterministic": True},
}


class SharedJob:
    def __init__(self, workers, servers, **options):
        self._size = workers, servers
        self._options = options
        self._job = None

    def run(self, name, test, arguments):
        try:
            if self._job is None:
                self._start()
            with contextlib.suppress(EOFError, ConnectionError):
                for pipe in self._pipes:
                    pipe.send((name, test, arguments))
                if all(pipe.poll(PATIENCE_S) and pipe.recv() for pipe in self._pipes):
                    return
            for pipe in self._pipes:
                with contextlib.suppress(ConnectionError):
                    pipe.send(None)
            successes([worker.outcome() for worker in self._workers])
            raise AssertionError("a worker died")
        except BaseException:
            self.close()
            raise

    def close(self):
        job, self._job = self._job, None
        if job is not None:
            job.close()

    def _start(self):
        self._pipes, theirs = zip(*(FORK.Pipe() for _ in range(self._size[0])), strict=True)

        def serve(kv):
            pipe = theirs[kv.rank]
            for name, test, arguments in iter(pipe.recv, None):
                passed = False
                try:
                    test(kv=kv.scope(name), **arguments)
                    kv.barrier()
                    passed = True
                finally:
                    pipe.send(passed)

        self._job = Job(*self._size)
        self._workers = self._job.start(serve, **self._options)


@pytest.fixture(scope="module", params=JOBS)
def kv(request):
    if JOBS[request.param] is None:
        yield None
        return
    job = SharedJob(**JOBS[request.param])
    yield job
    job.close()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "kv" not in pyfuncitem.funcargs:
        return None
    arguments = {name: value for name, value in pyfuncitem.callspec.params.items() if name != "kv"}
    if (job := pyfuncitem.funcargs["kv"]) is not None:
        job.run(pyfuncitem.name, pyfuncitem.function, arguments)
    else:
        with kvstore.create("local") as kv:
            pyfuncitem.function(kv=kv, **arguments)
    return True
