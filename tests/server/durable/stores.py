"""A store whose processes are forked from the test, so that it starts at once and its disk can fail."""

import contextlib
import errno
import os
import secrets
import signal
from pathlib import Path
from unittest import mock

import kvstore
from kvserver.checkpoint.storage import Location
from kvserver.launch.helper_processes import HelperProcesses
from kvserver.launch.processes import read_address
from kvserver.observe.status import fetch_status
from kvserver.transport.address import Address
from kvstore.store import serve_snapshots
from tests.jobs import FORK, PATIENCE_S, ForkedServer, Worker, successes


class Disk:
    """It outlives its stores. `strike` is "kill" or "fail", which happens once `countdown` has run out."""

    def __init__(self, path, strike="fail", room_bytes=None):
        self.path, self._strike, self._room_bytes = path, strike, room_bytes
        self.countdown = FORK.Value("i", -1, lock=False)
        self.has_struck = FORK.Value("i", False, lock=False)
        self.written_bytes = FORK.Value("q", 0, lock=False)

    def strike_at(self, operation):
        """With None, the disk works again."""
        self.has_struck.value, self.countdown.value = False, -1 if operation is None else operation

    def size_bytes(self):
        size_bytes = 0
        for folder, _, names in os.walk(self.path):
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    size_bytes += Path(folder, name).stat().st_size
        return size_bytes

    def install(self, server_pid):
        """In the writer's process."""

        def operate(half_done=lambda: None):
            countdown = self.countdown
            if countdown.value > 0:
                countdown.value -= 1
            elif countdown.value == 0:
                half_done()
                self.has_struck.value = True
                if self._strike == "kill":
                    os.kill(server_pid, signal.SIGKILL)
                    os.kill(os.getpid(), signal.SIGKILL)
                raise OSError(errno.EIO, os.strerror(errno.EIO))

        def write(location, chunks, real=Location._write):
            data = b"".join(chunks)
            operate(lambda: real(location, [data[: len(data) // 2]]))
            if self._room_bytes is not None and self.size_bytes() + len(data) > self._room_bytes:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            real(location, [data])
            self.written_bytes.value += len(data)
            operate()

        def hooked(real):
            return lambda *arguments: (os.path.lexists(str(arguments[0])) and operate(), real(*arguments))[1]

        Location._write, os.replace = write, hooked(os.replace)
        Location._delete, Location._delete_directory = (
            hooked(Location._delete),
            hooked(Location._delete_directory),
        )
        if self._room_bytes is not None:
            Location.free_bytes = lambda _: self._room_bytes - self.size_bytes()


class ForkedStore(contextlib.ExitStack):
    def __init__(self, disk, *flags, servers=1):
        super().__init__()
        self.token = secrets.token_hex()
        first = (
            "--persistent",
            "--bind=127.0.0.1:0",
            f"--data-dir={disk.path}",
            f"--servers={servers}",
            "--shards=1",
        )
        with mock.patch.object(HelperProcesses, "_start_writer"):
            self.servers = [self._serve(*first, *flags)]
        self.address = str(read_address(self.servers[0]))
        self.servers += [self._serve(f"--join={self.address}", "--shards=1") for _ in range(servers - 1)]
        self.spawn(lambda: (disk.install(self.servers[0].pid), serve_snapshots(self.address, str(disk.path))))

    def spawn(self, body):
        worker = Worker(body, {"KV_TOKEN": self.token, "KV_ADDRESS": self.address})
        self.callback(worker.kill)
        return worker

    def start(self, body, workers=1, **options):
        def main(rank):
            with kvstore.create(rank=rank, num_workers=workers, timeout=PATIENCE_S / 2, **options) as kv:
                return body(kv)

        return [self.spawn(lambda rank=rank: main(rank)) for rank in range(workers)]

    def job(self, body, workers=1, **options):
        return successes([worker.outcome() for worker in self.start(body, workers, **options)])[0]

    def try_client(self, body):
        def main():
            with kvstore.connect(timeout=PATIENCE_S / 2) as kv:
                return body(kv)

        return self.spawn(main).outcome()

    def client(self, body):
        return successes([self.try_client(body)])[0]

    def status(self):
        return fetch_status(Address.parse(self.address), self.token)

    def _serve(self, *flags):
        server = ForkedServer(self.token, *flags)
        self.callback(server.stdout.close)
        self.callback(server.wait)
        self.callback(server.kill)
        return server
