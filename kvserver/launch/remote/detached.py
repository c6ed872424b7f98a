"""`--detach`: moves the launcher to the coordinator's host, so that the job needs no ssh connection.

Hosts may have no keys for one another. So each agent starts a second one, which connects to the new launcher
with a key of its own. They meet at the coordinator's port, before the coordinator takes it.
"""

import contextlib
import functools
import logging
import os
import queue
import secrets
import socket
import sys
import time
from typing import Any

from kvserver.background import on_daemon_thread
from kvserver.errors import KVStoreError
from kvserver.launch.cluster import Cluster
from kvserver.launch.host import Host, HostLost, MachineConnection, at_once
from kvserver.launch.job import JobRequest
from kvserver.launch.launcher import launch
from kvserver.launch.remote import agent, channel
from kvserver.launch.remote.connection import AgentConnection
from kvserver.network.survey import names_text
from kvserver.observe.logs import log_to_stderr
from kvserver.wire.control import Fail

logger = logging.getLogger("kvserver")

_KEY_BYTES = 32
_POLL_S = 0.05


def detach(job: JobRequest, cluster: Cluster) -> str:
    """Start the job so that it outlives this process. Return a text on how to watch it and stop it."""
    layout = cluster.lay_out(job)
    head, hosts = layout.servers[0], list(cluster.hosts.values())
    keys, node = [secrets.token_bytes(_KEY_BYTES) for _ in hosts], layout.nodes[head]
    described = [(host.name, host.shell, layout.nodes[host].address) for host in hosts]
    log = f"kvserver-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}.log"
    order = job, node.listen_host, described, keys, dict(head.variables), channel.SILENCE_S
    log = head.call("start_detached", __name__, order, log)
    port, pid = _hear(head)

    def follow(number: int) -> None:
        order = node.address, port, number, keys[number], channel.SILENCE_S
        hosts[number].call("start_detached", agent.__name__, order)

    at_once(follow, range(len(hosts)))
    (status_command,) = _hear(head)
    return (
        f"The job is running, and its launcher is now pid {pid} on {head.name}.\n"
        f"To watch its output: {head.command_text('tail', '-f', log)}\n"
        f"To see its status: {status_command}\n"
        f"To stop it: {head.command_text('kill', str(pid))}"
    )


def _hear(head: Host) -> list[Any]:
    kind, *fields = head.call("hear_from_detached")
    if kind == "error":
        raise Fail(*fields).error()
    return list(fields)


def _run(starter: channel.AgentChannel) -> int:
    (fields, bind, described, keys, variables, silence_s), *_ = starter.receive(agent.HAND_OVER_S)
    job, names = JobRequest(*fields), [name for name, _, _ in described]
    try:
        listener = socket.create_server(
            (bind, job.port), family=socket.AF_INET6 if ":" in bind else socket.AF_INET
        )
    except OSError as error:
        raise KVStoreError(f"cannot listen on {bind}: {error.strerror}") from None
    with listener:
        starter.send("listening", listener.getsockname()[1], os.getpid())
        connections = _accept(listener, names, keys, silence_s)

    def take_connection(name: str) -> MachineConnection:
        if name not in connections:
            raise HostLost(f"a detached job cannot connect to {name} again")
        return connections.pop(name)

    is_announced = False

    def started(status_command: str) -> None:
        nonlocal is_announced
        try:
            if not is_announced:
                starter.send("started", status_command)
        except OSError:
            raise KVStoreError(
                "the command was interrupted before it could say how to stop the job"
            ) from None
        is_announced = True

    hosts = {
        name: Host(
            name, functools.partial(take_connection, name), variables, shell, functools.partial(str, address)
        )
        for name, shell, address in described
    }
    with Cluster(hosts) as cluster:
        return launch(job, cluster, started)


def _accept(
    listener: socket.socket, names: list[str], keys: list[bytes], silence_s: float
) -> dict[str, MachineConnection]:
    arrivals = queue.SimpleQueue[tuple[str, socket.socket, channel.AgentChannel]]()

    def authenticate(connection: socket.socket) -> None:
        try:
            connection.settimeout(silence_s)
            greeting = connection.recv(agent.HOST_NUMBER.size, socket.MSG_WAITALL)
            (number,) = agent.HOST_NUMBER.unpack(greeting)
            connection.settimeout(None)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link = channel.AgentChannel(connection.fileno(), connection.fileno(), keys[number])
            link.receive(silence_s)  # Only that host's agent can make a heartbeat that decrypts.
            arrivals.put((names[number], connection, link))
        except Exception:
            connection.close()

    connections: dict[str, MachineConnection] = {}
    listener.settimeout(_POLL_S)
    deadline_s = time.monotonic() + silence_s
    while absent := [name for name in names if name not in connections]:
        if time.monotonic() > deadline_s:
            raise HostLost(f"{names_text(absent)} did not connect to the detached launcher")
        with contextlib.suppress(TimeoutError):
            on_daemon_thread(functools.partial(authenticate, listener.accept()[0]))
        while not arrivals.empty():
            name, connection, link = arrivals.get()
            if name not in connections:
                connections[name] = AgentConnection(
                    name, link, silence_s, functools.partial(_hang_up, connection, link)
                )
    return connections


def _hang_up(connection: socket.socket, link: channel.AgentChannel) -> str:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    link.stop_sending()
    connection.close()
    return ""


def _main() -> int:
    log_to_stderr("kvserver launch")
    starter = channel.AgentChannel(agent.STDIN, agent.STDIN)
    try:
        status = _run(starter)
    except KVStoreError as error:
        logger.error("%s: %s", type(error).__name__, error)
        with contextlib.suppress(OSError):
            starter.send("error", *Fail.of(error))
        status = 1
    logger.info("the job has ended, with status %d", status)
    return status


if __name__ == "__main__":
    sys.exit(_main())
