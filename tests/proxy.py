"""A TCP relay on loopback that a test can stop after so many bytes, and whose traffic it can read."""

import contextlib
import math
import socket
import struct
import sys
import threading

import psutil

import kvstore
from kvserver.core.link import window
from kvserver.launch.processes import read_address
from kvserver.transport.address import Address
from kvserver.transport.tcp import borrowed
from tests.jobs import FORK, PATIENCE_S, SOCKETS_ONLY, successes

# Left to itself a window follows the machine's load, and could let more leave than a test has rationed.
# Each acknowledgement waits behind one window of bytes.
WINDOW_BYTES = 2 * 2**20
_SERVE = f"""
import sys, kvserver.cli, kvserver.core.link.window as window
window.WINDOW_BYTES_MAX = {WINDOW_BYTES}
sys.exit(kvserver.cli.main())
"""


class Lane:
    """One direction of all of a relay's connections."""

    def __init__(self):
        self.passed = bytearray()
        self.passes_end = True
        self.flip_at = None
        """The place of a byte to corrupt."""
        self._limit = math.inf
        self._changed = threading.Condition()

    def allow(self, count):
        """Pass `count` more bytes from now on, and then hold the rest back."""
        with self._changed:
            self._limit = len(self.passed) + count
            self._changed.notify_all()

    def wait_until_stalled(self):
        with self._changed:
            assert self._changed.wait_for(lambda: len(self.passed) == self._limit, PATIENCE_S / 4)

    def pump(self, source, sink):
        self.sink = sink
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                while data:
                    with self._changed:
                        self._changed.wait_for(lambda: len(self.passed) < self._limit)
                        count = min(len(data), self._limit - len(self.passed))
                        if (
                            self.flip_at is not None
                            and 0 <= (place := self.flip_at - len(self.passed)) < count
                        ):
                            data = data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]
                        self.passed += data[:count]
                        self._changed.notify_all()
                    sink.sendall(data[:count])
                    data = data[count:]
        with contextlib.suppress(OSError):
            if self.passes_end:
                sink.shutdown(socket.SHUT_WR)


class Relay:
    """Its threads are never ended, so it belongs in a worker's process."""

    def __init__(self, listener, target):
        self.up, self.down = Lane(), Lane()
        self._connections = []
        self._resets = False
        self._lock = threading.Lock()
        self._listener = listener
        listener.listen()
        threading.Thread(target=self._accept, args=(listener, target), daemon=True).start()

    def reset(self):
        """End the first connection with a TCP reset at both ends, and lose what is on its way."""
        self.up.passes_end = self.down.passes_end = False
        for connection in self._connections[:2]:
            _reset(connection)

    def keep_resetting(self, resets):
        """Begin or cease to reset all connections, new ones too."""
        with self._lock:
            self._resets = resets
            while resets and self._connections:
                _reset(self._connections.pop())

    def cut(self):
        """End all connections, and refuse new ones."""
        self._listener.shutdown(socket.SHUT_RDWR)
        for connection in self._connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _accept(self, listener, target):
        while True:
            try:
                near = listener.accept()[0]
            except OSError:
                return
            with self._lock:
                self._pass_on(near, target)

    def _pass_on(self, near, target):
        far = socket.socket()
        if self._resets or far.connect_ex(target):
            far.close()
            _reset(near)
            return
        self._connections += near, far
        for lane, source, sink in ((self.up, near, far), (self.down, far, near)):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=lane.pump, args=(source, sink), daemon=True).start()


class Door:
    """A relay to `target` in a process of its own, which ends with the `site`."""

    def __init__(self, site, target):
        listener, address = site.reserve()
        self.address, (self._orders, orders) = str(address), FORK.Pipe()

        def obey():
            relay = Relay(listener, Address.parse(target))
            while True:
                orders.send(relay.keep_resetting(orders.recv()))

        site.spawn(obey)
        self._order(resets=False)

    @contextlib.contextmanager
    def resetting(self):
        self._order(resets=True)
        yield
        self._order(resets=False)

    def _order(self, resets):
        self._orders.send(resets)
        assert self._orders.poll(PATIENCE_S)
        self._orders.recv()


def _reset(connection):
    with connection, contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        # Closing alone would wait for the thread that reads it.
        connection.shutdown(socket.SHUT_RD)


def reset_own(connection):
    """End one of this process's connections in both directions, under ZeroMQ's feet."""
    with contextlib.suppress(OSError), borrowed(connection.fd) as own:
        own.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        own.shutdown(socket.SHUT_RDWR)
        return True
    return False


def connections():
    return [one for one in psutil.Process().net_connections("tcp") if one.status == psutil.CONN_ESTABLISHED]


def run_behind_relays(site, body, token="", flags=()):
    """Run `body(kv, data, control)` as a job's only worker, whose connections pass through those relays."""
    (data_door, advertised), (control_door, address) = site.reserve(), site.reserve()
    data_port, control_port = site.reserve()[1], site.reserve()[1]
    env = {**SOCKETS_ONLY, "KV_TOKEN": token, "KV_PACK": "0"}  # So that tests can count and ration bytes.
    flags = *flags, "--bind", control_port, "--data-port", data_port.port, "--advertise", advertised
    server = site.start(sys.executable, "-c", _SERVE, "serve", "--workers=1", *flags, env=env)
    read_address(server)

    def main():
        window.WINDOW_BYTES_MAX = WINDOW_BYTES
        relays = Relay(data_door, data_port), Relay(control_door, control_port)
        with kvstore.create(address=str(address), timeout=PATIENCE_S / 4) as kv:
            body(kv, *relays)

    successes([site.spawn(main, **env).outcome()])
    return server
