"""Several hosts on one Linux machine, joined by links of a chosen rate and delay.

    with Network(2, rate_mbit=500) as network:
        first, second = network.hosts
        server = first.popen(["kvserver", "serve", "--bind", f"{first.address}:9091", ...])
        network.set_rate(100)
        print(second.counters().sent_bytes)

Each host has its own network namespace, host name and /dev/shm, so that nothing but its link leads to the
others. The link is a veth pair to a bridge, with a token bucket on each end: one is the host's network card,
the other the switch's output queue. The bridge is in a namespace too, and no route leads out.

The namespaces have no names. Each is held by a process that ends with its parent, as does every process
started on a host. So networks never collide, and nothing is left behind, even after SIGKILL.

Needs root or `unshare -Urn`, iproute2 and util-linux.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

INTERFACE = "eth0"
HOSTS_MAX = 250
_TAP = "delay0"
_DIE_WITH_PARENT = ("setpriv", "--pdeathsig", "KILL")
_COMMAND_TIMEOUT_S = 30


class NetworkError(RuntimeError):
    """The hosts or their links could not be set up."""


class Counters(NamedTuple):
    """Bytes through an interface since it was made. A burst that left in one piece counts one header."""

    sent_bytes: int
    received_bytes: int


def read_counters(pid: int) -> Counters:
    """The counters of the host on which process `pid` runs."""
    for line in Path(f"/proc/{pid}/net/dev").read_text().splitlines():
        name, _, fields = line.partition(":")
        if name.strip() == INTERFACE:
            return Counters(sent_bytes=int(fields.split()[8]), received_bytes=int(fields.split()[0]))
    raise NetworkError(f"process {pid} has no interface {INTERFACE}")


def available() -> bool:
    """Whether this process may build a `Network`."""
    try:
        with Network(1):
            return True
    except (NetworkError, OSError):
        return False


class _Namespace:
    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        hold = ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo ready && exec sleep infinity"]
        holder = self._start(hold, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        assert holder.stdout is not None
        answer = holder.stdout.readline().strip()
        if answer != "ready":
            raise NetworkError(f"cannot make a network namespace ({answer}). Use root, or `unshare -Urn`.")
        self.pid = holder.pid

    def popen(self, command: Sequence[str], **options: Any) -> "subprocess.Popen[Any]":
        """Start `command` here, with `subprocess.Popen`'s options.

        Its process group is killed when the network closes. The process is also killed when the calling
        thread ends.
        """
        return self._start(self._enter(command, options.pop("cwd", ".")), **options)

    def shell(self, *lines: str) -> str:
        """Run shell commands here until the first failure, and return their output."""
        command = self._enter(["sh", "-ec", "\n".join(lines)], ".")
        done = subprocess.run(command, capture_output=True, text=True, timeout=_COMMAND_TIMEOUT_S)
        if done.returncode:
            raise NetworkError(f"{done.stderr.strip()}, from: {'; '.join(lines)}")
        return done.stdout

    def _enter(self, command: Sequence[str], cwd: str | Path) -> list[str]:
        # Entering a mount namespace resets the working directory.
        enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount"]
        return [*enter, "env", f"--chdir={Path(cwd).absolute()}", *command]

    def _start(self, command: Sequence[str], **options: Any) -> "subprocess.Popen[Any]":
        options["start_new_session"] = True
        process = self._cleanup.enter_context(subprocess.Popen([*_DIE_WITH_PARENT, *command], **options))
        self._cleanup.callback(_kill_group, process)
        return process


def _kill_group(process: "subprocess.Popen[Any]") -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


class Host(_Namespace):
    """One machine, whose `name` resolves to its `address` on every host of the network."""

    def __init__(self, index: int, cleanup: ExitStack) -> None:
        super().__init__(cleanup)
        self.name = f"host{index}"
        self.address = f"10.77.0.{index + 1}"
        self.mac = f"02:00:00:00:00:{index + 1:02x}"

    def counters(self) -> Counters:
        return read_counters(self.pid)


class Network:
    """A context manager for `hosts` hosts on one switch.

    `rate_mbit` limits each link in each direction; None leaves it unshaped. `delay_ms` is added on the way
    from any host to any other, so a round trip grows by twice that. `congestion` names TCP's algorithm,
    "bbr" or "reno"; None keeps the machine's.
    """

    def __init__(
        self,
        hosts: int,
        *,
        rate_mbit: float | None = None,
        delay_ms: float = 0,
        congestion: str | None = None,
    ) -> None:
        if not 1 <= hosts <= HOSTS_MAX:
            raise ValueError(f"a network has 1 to {HOSTS_MAX} hosts, not {hosts}")
        self.hosts: list[Host] = []
        self._count = hosts
        self._rate_mbit = rate_mbit
        self._delay_ms = delay_ms
        self._congestion = congestion

    def __enter__(self) -> "Network":
        with ExitStack() as cleanup:
            self._switch = _Namespace(cleanup)
            self._switch.shell("ip link add name bridge0 type bridge", "ip link set bridge0 up")
            self.hosts = [Host(index, cleanup) for index in range(self._count)]
            for host in self.hosts:
                self._plug_in(host)
            if self._rate_mbit is not None:
                self.set_rate(self._rate_mbit)
            if self._delay_ms:
                self._add_delay()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def set_rate(self, rate_mbit: float) -> None:
        """Change the rate of every link, also while it is in use. Queued packets stay."""
        bucket = f"root tbf rate {rate_mbit}mbit burst 256kb limit 4mb"
        self._switch.shell(*(f"tc qdisc replace dev {host.name} {bucket}" for host in self.hosts))
        for host in self.hosts:
            host.shell(f"tc qdisc replace dev {INTERFACE} {bucket}")

    def _plug_in(self, host: Host) -> None:
        self._switch.shell(
            f"ip link add name {host.name} type veth"
            f" peer name {INTERFACE} address {host.mac} netns {host.pid}",
            f"ip link set {host.name} master bridge0 up",
            f"bridge fdb replace {host.mac} dev {host.name} master static",
        )
        names = ["127.0.0.1 localhost", *(f"{other.address} {other.name}" for other in self.hosts)]
        host.shell(
            f"hostname {host.name}",
            "mount -t tmpfs tmpfs /dev/shm",
            *(f"echo {line} >> /dev/shm/hosts" for line in names),
            "mount --bind /dev/shm/hosts /etc/hosts",
            "rm /dev/shm/hosts",
            "ip link set lo up",
            f"ip address add {host.address}/24 dev {INTERFACE}",
            f"ip link set {INTERFACE} up",
        )
        if self._congestion:
            host.shell(f"echo {self._congestion} > /proc/sys/net/ipv4/tcp_congestion_control")

    def _add_delay(self) -> None:
        """Divert all that enters the switch through a relay, since not every kernel has netem."""
        relay = [sys.executable, str(Path(__file__).with_name("relay.py")), _TAP, str(self._delay_ms)]
        started = self._switch.popen(relay, stdout=subprocess.PIPE).stdout
        if started is None or not started.readline():
            raise NetworkError("the relay that adds delay did not start; it needs access to /dev/net/tun")
        divert = f"u32 match u32 0 0 action mirred egress redirect dev {_TAP}"
        self._switch.shell(
            f"ip link set {_TAP} master bridge0 txqueuelen 10000 up",
            # Every host's frames now arrive by the tap, which must not teach the bridge that they live there.
            f"bridge link set dev {_TAP} learning off",
            *(f"tc qdisc add dev {host.name} ingress" for host in self.hosts),
            *(f"tc filter add dev {host.name} ingress {divert}" for host in self.hosts),
        )
