"""Runs a function on the workers of a job of real processes.

Workers are forked, so they start in milliseconds with torch loaded, and the function may be a closure. So are
the servers of a `Job`, while a `Site` starts them as a user does.
"""

import contextlib
import faulthandler
import gc
import logging
import multiprocessing
import os
import pickle
import secrets
import signal
import socket
import subprocess
import sys
import time
import traceback

import psutil

import kvserver.cli
import kvserver.server
import kvstore
from kvserver.launch.processes import read_address
from kvserver.observe.status import fetch_status
from kvserver.transport.address import LOOPBACK, Address
from kvstore.connection import waiting

FORK = multiprocessing.get_context("fork")
PATIENCE_S = 120
# For tests that wait for a silence to be noticed. On a crowded machine, a healthy process may pause for 3 s.
HEARTBEAT_S = 6
KVSERVER = (sys.executable, "-m", "kvserver")
SOCKETS_ONLY = {"KV_SHM": "0"}
_SHOW_STACKS = signal.SIGUSR2
_STDERR = 2


def _leave_pytest(env):
    """In a process that has just been forked."""
    # The test process's garbage is not ours to finalize, and a finalizer would swallow a Ctrl-C.
    gc.freeze()
    # A shell ignores SIGINT in what it runs in the background.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    faulthandler.register(_SHOW_STACKS, file=_STDERR)
    os.environ.update(env)


class Worker:
    """Runs `body()` in a process of its own, with `env` added to the environment."""

    def __init__(self, body, env):
        self._pipe, theirs = FORK.Pipe(duplex=False)
        self.process = FORK.Process(target=self._main, args=(body, env, theirs))
        self.process.start()
        theirs.close()

    @staticmethod
    def _main(body, env, pipe):
        _leave_pytest(env)
        try:
            outcome = body()
        except BaseException as error:
            error.worker_traceback = traceback.format_exc()
            outcome = error if isinstance(error, Exception) else AssertionError(error.worker_traceback)
        # Not `send`, for which torch would pass tensors in shared memory that dies with this process.
        pipe.send_bytes(pickle.dumps(outcome))

    def outcome(self):
        """What the body returned or raised. None if the process died."""
        if not self._pipe.poll(PATIENCE_S):
            self._hangs("in its body")
        try:
            outcome = pickle.loads(self._pipe.recv_bytes())
        except EOFError:
            outcome = None
        # Not `join`, which waits for a pipe that the worker's own children may have inherited.
        deadline_s = time.monotonic() + PATIENCE_S / 2
        while self.process.is_alive():
            if time.monotonic() > deadline_s:
                self._hangs(f"at exit, after {outcome!r:.200}")
            self.process.join(0.02)
        return outcome

    def _hangs(self, where):
        os.kill(self.process.pid, _SHOW_STACKS)
        self.process.join(1)
        raise AssertionError(f"worker {self.process.pid} hangs {where}; see its stacks on stderr")

    def kill(self):
        self.process.kill()
        self.process.join()


class ForkedServer:
    """`kvserver serve` without the cost of its imports. It stands in for a `subprocess.Popen`."""

    def __init__(self, token, *flags):
        ours, theirs = os.pipe()
        self._process = FORK.Process(target=self._main, args=(token, flags, theirs))
        self._process.start()
        os.close(theirs)
        self.pid, self.kill, self.stdout = self._process.pid, self._process.kill, os.fdopen(ours, "rb")

    @staticmethod
    def _main(token, flags, stdout):
        _leave_pytest({"KV_TOKEN": token})
        logging.root.handlers.clear()
        sys.stdout = os.fdopen(stdout, "w")
        sys.exit(kvserver.cli.main(["serve", "--quiet", f"--parent={os.getppid()}", *flags]))

    def send_signal(self, number):
        os.kill(self.pid, number)

    def wait(self):
        self._process.join(PATIENCE_S)
        assert self._process.exitcode is not None, f"server {self.pid} does not end"
        return self._process.exitcode


class Servers:
    """They end with the `job`."""

    def __init__(self, job, workers, servers, workers_min, flags, own_flags):
        self.workers, self.token, self.processes, self._job = workers, secrets.token_hex(), [], job
        size = f"{workers_min}:{workers}" if workers_min else workers
        self._job_flags, self._own_flags = (f"--workers={size}", f"--servers={servers}", *flags), own_flags
        self.address = self._serve(f"--bind={LOOPBACK}:0", *self._job_flags)
        for _ in range(servers - 1):
            self.add()

    def add(self, *flags):
        self._serve(f"--join={self.address}", *flags)
        return self.processes[-1]

    def restart_coordinator(self):
        self._serve(f"--bind={self.address}", *self._job_flags)
        return self.processes[-1]

    def env(self, rank):
        return {"KV_ADDRESS": self.address, "KV_TOKEN": self.token, "KV_RANK": str(rank)}

    def _serve(self, *flags):
        self.processes.append(server := ForkedServer(self.token, *flags, *self._own_flags))
        self._job.callback(server.wait)
        self._job.callback(server.kill)
        return str(read_address(server))


class Job(contextlib.ExitStack):
    """Servers, and workers that the test starts when it likes. All are gone after the `with` statement."""

    def __init__(self, workers=2, servers=1, workers_min=None, flags=(), own_flags=()):
        """`flags` are the coordinator's, and `own_flags` every server's."""
        super().__init__()
        try:
            self.servers = Servers(self, workers, servers, workers_min, flags, own_flags)
        except BaseException:
            self.close()
            raise

    def spawn(self, body, rank, **env):
        worker = Worker(body, {**self.servers.env(rank), **env})
        self.callback(worker.kill)
        return worker

    def start(self, body, env=None, **options):
        """Run `body(kv)` on every rank. `options` go to `create`."""

        def main():
            with kvstore.create(**{"timeout": PATIENCE_S / 2, **options}) as kv:
                return body(kv)

        return [self.spawn(main, rank, **(env or {})) for rank in range(self.servers.workers)]

    def status(self):
        return fetch_status(Address.parse(self.servers.address), self.servers.token)

    def exit_codes(self):
        """The servers', once they have ended of their own accord."""
        return [server.wait() for server in self.servers.processes]


class Site(contextlib.ExitStack):
    """For jobs that are put together by hand. Whatever it starts is gone after the `with` statement."""

    def start(self, *command, env=None, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        env = {**os.environ, "PYTHONFAULTHANDLER": "1", **(env or {})}
        process = self.enter_context(subprocess.Popen(list(map(str, command)), env=env, **pipes, **options))
        self.callback(process.kill)
        return process

    def serve(self, *flags, env=None):
        """Start `kvserver serve`, and return its process and the address that it printed."""
        process = self.start(*KVSERVER, "serve", *flags, env=env)
        return process, str(read_address(process))

    def run(self, *arguments, env=None):
        """Run `kvserver` to its end."""
        return finish(self.start(*KVSERVER, *arguments, env=env))

    def spawn(self, body, **env):
        worker = Worker(body, env)
        self.callback(worker.kill)
        return worker

    def reserve(self):
        """A socket that refuses connections, on a port that only a server told to can take."""
        holder = self.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((LOOPBACK, 0))
        return holder, Address(*holder.getsockname())


def finish(process):
    """Wait for a process of a `Site`, and return its exit code and what it has not yet been read to say."""
    if process.stdout.closed:
        process.stdout = None
    try:
        out, err = process.communicate(timeout=PATIENCE_S)
    except subprocess.TimeoutExpired:
        # With PYTHONFAULTHANDLER set, this makes it print its stacks.
        process.send_signal(signal.SIGABRT)
        raise AssertionError(
            f"{process.args} hangs:\n{process.communicate(timeout=10)[1].decode()}"
        ) from None
    return subprocess.CompletedProcess(process.args, process.returncode, (out or b"").decode(), err.decode())


def logged(notify=lambda text: None):
    """In a worker: the list to which the product's log lines are appended from now on."""
    lines = []

    class Collector(logging.Handler):
        def emit(self, record):
            lines.append(record.getMessage())
            notify(lines[-1])

    for name in ("kvstore", "kvserver"):
        logging.getLogger(name).addHandler(Collector())
    return lines


def time_out_once_logged(words):
    """In a worker: make a wait time out once its log line has these words, however long that takes."""

    def notify(line):
        if words in line:
            waiting.Waits.timeout_s = property(lambda _: 0.01)

    waiting.WAIT_LOG_S, waiting._INQUIRY_S = 0.1, PATIENCE_S
    logged(notify)


def outcomes(body, workers=2, servers=1, **options):
    """What `body(kv)` returned or raised, by rank."""
    with Job(workers, servers) as job:
        return [worker.outcome() for worker in job.start(body, **options)]


def run_job(body, workers=2, servers=1, **options):
    """What `body(kv)` returned, by rank. Fails if it raised anywhere."""
    return successes(outcomes(body, workers, servers, **options))


def successes(results):
    errors = [(rank, result) for rank, result in enumerate(results) if isinstance(result, Exception)]
    # The others' `WorkerLost` is only the echo of the first real error.
    for rank, error in sorted(errors, key=lambda item: isinstance(item[1], kvstore.WorkerLost)):
        raise AssertionError(f"rank {rank} raised:\n{getattr(error, 'worker_traceback', error)}")
    return results


def alive(process):
    try:
        # A process shows as a zombie once its main thread has ended. Its sockets close with its last thread.
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.NoSuchProcess:
        return False


def eventually(condition, what):
    """Return the first true value of `condition()`."""
    deadline_s = time.monotonic() + PATIENCE_S / 2
    while not (value := condition()):
        assert time.monotonic() < deadline_s, f"never happened: {what}"
        time.sleep(0.02)
    return value
