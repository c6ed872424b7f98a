"""Hosts in network namespaces, each with a real sshd. Keys, users and firewalls are all the test's own."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from benchmarks.network import INTERFACE, Network, available
from tests.jobs import alive, eventually, finish

SEARCH_PATH = f"{os.environ['PATH']}:/usr/sbin"
SSHD = shutil.which("sshd", path=SEARCH_PATH)
NFT = shutil.which("nft", path=SEARCH_PATH)
# In a user namespace, sshd cannot change to its unprivileged user.
_IS_ROOT = Path("/proc/self/uid_map").exists() and "4294967295" in Path("/proc/self/uid_map").read_text()

needs_lab = pytest.mark.skipif(
    not (SSHD and NFT and _IS_ROOT and available()),
    reason="needs root, sshd, nftables and network namespaces",
)

WORKER = """
import json, os, signal, socket, subprocess, sys, time
import numpy, kvstore
rank, life = int(os.environ["RANK"]), int(os.environ.get("KV_RESTART_COUNT", 0))
def say(*things):
    os.write(1, json.dumps(things).encode() + b"\\n")
def status():
    from kvserver.observe.status import fetch_status
    engine = kv._engine
    return fetch_status(engine.address, engine._token)
def server_hosts():
    return [server["process"].split()[-1] for server in status()["servers"]]
def total():
    return sorted(set(kv.pushpull("sum", numpy.full(300_000, kv.rank + 1.0)).tolist()))
"""


def python(script, *arguments):
    return ["python", "-c", WORKER + script, *map(str, arguments)]


class Lab(contextlib.ExitStack):
    """`laptop` is host0. The others are in `hosts`, by name, and accept its key."""

    def __init__(self, folder, hosts=3, ssh=True, **links):
        super().__init__()
        self.folder, self._keys = folder, folder / "ssh"
        self.network = self.enter_context(Network(hosts + 1, **links))
        self.laptop, *others = self.network.hosts
        self.hosts = {host.name: host for host in others}
        self._namespaces = {os.readlink(f"/proc/{host.pid}/ns/net"): host for host in self.network.hosts}
        self.callback(self._kill_all)
        self.env = {**os.environ, "PATH": f"{self._keys}:{Path(sys.executable).parent}:{SEARCH_PATH}"}
        if ssh:
            self._start_sshd()

    def start(self, *command, on=None, **env):
        pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
        options = {"env": self.env | env, "cwd": self.folder, "stdin": subprocess.DEVNULL, "bufsize": 0}
        return (self.hosts[on] if on else self.laptop).popen(list(map(str, command)), **pipes, **options)

    def kv(self, verb, flags, *command, **env):
        return self.start(
            "python", "-m", "kvserver", verb, *flags.split(), *["--"] * bool(command), *command, **env
        )

    def run(self, *arguments, **env):
        return finish(self.kv(*arguments, **env))

    def as_torchrun(self, command, names, **env):
        """Start one worker on each host with torchrun's variables, which is much quicker than torchrun."""
        env |= {"WORLD_SIZE": str(len(names)), "MASTER_ADDR": names[0], "MASTER_PORT": "29500"}
        return [self.start(*command, on=name, RANK=str(rank), **env) for rank, name in enumerate(names)]

    def processes(self, *names):
        """All that runs on these hosts, or on any, but for the lab's own."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                host = self._namespaces.get(os.readlink(f"/proc/{process.pid}/ns/net"))
                is_wanted = host and host.pid != process.pid and (not names or host.name in names)
                if is_wanted and not process.name().startswith("sshd") and alive(process):
                    found.append(process)
        return found

    def assert_nothing_is_left(self):
        eventually(lambda: not self.processes(), "all processes end")

    def unplug(self, name):
        (self.hosts.get(name) or self.laptop).shell(f"ip link set {INTERFACE} down")

    def firewall(self, name, *rules):
        """Rules for what arrives from other hosts."""
        self._nft(name, "in", "filter hook input priority 0", f"iifname != {INTERFACE} accept", *rules)

    def accept_only(self, name, ports):
        self.firewall(
            name, "ct state established accept", f"tcp dport {{ {ports} }} accept", "meta l4proto tcp reject"
        )

    def hide_behind_nat(self, name, router, forwarded="22"):
        """Give a host a private address behind another one, which forwards some ports."""
        inner, outer = self.hosts[name], self.hosts[router]
        inner.shell(f"ip link delete {INTERFACE}")
        outer.shell(
            f"ip link add name inside type veth peer name {INTERFACE} netns {inner.pid}",
            "ip address add 192.168.5.1/24 dev inside && ip link set inside up",
            "echo 1 > /proc/sys/net/ipv4/ip_forward",
        )
        inner.shell(
            f"ip address add 192.168.5.2/24 dev {INTERFACE} && ip link set {INTERFACE} up",
            "ip route add default via 192.168.5.1",
        )
        self._nft(router, "out", "nat hook postrouting priority 100", "ip saddr 192.168.5.2 masquerade")
        forward = f"ip daddr {outer.address} tcp dport {{ {forwarded} }} dnat to 192.168.5.2"
        self._nft(router, "back", "nat hook prerouting priority -100", forward)
        self.configure_ssh(name, f"HostName {outer.address}")

    def configure_ssh(self, name, setting):
        if (config := self._keys / "config").exists():
            config.write_text(f"Host {name}\n{setting}\n{config.read_text()}")

    def name_itself_loopback(self, name):
        """As Debian does. `Network` has given the host an /etc/hosts of its own."""
        others = [f"echo {host.address} {host.name}" for host in self.hosts.values() if host.name != name]
        self.hosts[name].shell(
            f"(echo 127.0.1.1 {name}; echo 127.0.0.1 localhost; {'; '.join(others)}) > /etc/hosts"
        )

    def replace_file(self, name, path, text):
        """On that host alone."""
        with tempfile.NamedTemporaryFile("w", dir=self.folder, delete=False) as file:
            file.write(text)
        self.hosts[name].shell(f"mount --bind {file.name} {path}")

    def _nft(self, name, chain, kind, *rules):
        script = f"table ip lab {{ chain {chain}_ {{ type {kind}; {'; '.join(rules)}; }}; }}"
        self.hosts[name].shell(f"{NFT} '{script}'")

    def _start_sshd(self):
        keys = self._keys
        keys.mkdir()
        for name in ("host", "user", "stranger"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", keys / name], check=True)
        (keys / "known").write_text(f"* {(keys / 'host.pub').read_text()}")
        (keys / "config").write_text(
            f"Host *\nUserKnownHostsFile {keys}/known\nGlobalKnownHostsFile /dev/null\nIdentityAgent none\n"
            f"IdentitiesOnly yes\nKexAlgorithms curve25519-sha256\nIdentityFile {keys}/user\n"
        )
        (keys / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {keys}/config "$@"\n')
        (keys / "ssh").chmod(0o755)
        (keys / "sshd").write_text(
            f"HostKey {keys}/host\nAuthorizedKeysFile {keys}/user.pub\nStrictModes no\nPidFile none\n"
            "PasswordAuthentication no\nKbdInteractiveAuthentication no\nListenAddress 0.0.0.0\n"
        )
        (keys / ".bashrc").write_text("printf 'Welcome! This greeting has no line end.'\n")
        for name, host in self.hosts.items():
            self.replace_file(
                name, "/etc/passwd", f"root:*:0:0::{keys}:/bin/bash\nsshd:*:100:100::/:/bin/false\n"
            )
            host.shell("mount -t tmpfs -o mode=755 tmpfs /run", "mkdir /run/sshd")
            host.popen([SSHD, "-D", "-f", str(keys / "sshd"), "-E", str(keys / f"{name}.log")])
        for name in self.hosts:
            log = keys / f"{name}.log"
            eventually(lambda log=log: log.exists() and "listening" in log.read_text(), "sshd listens")

    def _kill_all(self):
        holders = {host.pid for host in self.network.hosts}
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if (
                    os.readlink(f"/proc/{process.pid}/ns/net") in self._namespaces
                    and process.pid not in holders
                ):
                    process.kill()


def await_line(stream, words):
    """Read a process's output up to the line with these words, and return that."""
    seen = []
    while words not in (line := stream.readline().decode()):
        assert line, f"{words!r} never came, after:\n{''.join(seen)}"
        seen.append(line)
    return line
