"""`kvstore check` as the workers of a job whose servers already run."""

import contextlib
import functools
import os
import socket
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from kvserver.background import results_within
from kvserver.environment import setting
from kvserver.errors import Timeout
from kvserver.limits import PIECE_BYTES_MIN
from kvserver.network.prober import Identity, Prober, Request
from kvserver.network.report import CheckReport
from kvserver.network.responder import CONNECT_S
from kvserver.network.survey import Node, Ports, Survey
from kvserver.observe.status import fetch_status
from kvserver.transport.address import Address
from kvserver.transport.auth import read_token
from kvserver.transport.interfaces import own_address_toward
from kvserver.transport.reachability import find, probe_data_port
from kvstore.store import KVStore, create, lowlevel

_POLL_S = 0.2
_CHECK_S = 60.0
# A key of this size is not cut, so it lies on one server.
_KEY_BYTES = PIECE_BYTES_MIN
_KEYS_FOR_A_SERVER, _KEYS_MAX = 4, 128
_PULL_S, _PULLS_S_MAX = 0.5, 8.0


def check_with_servers(timeout_s: float, report: CheckReport) -> bool:
    """Fill in the report, and return whether this process should show it."""
    began_s, address = time.monotonic(), Address.parse(setting("KV_ADDRESS"))
    try:
        coordinator, _ = find(address, timeout_s, began_s)
    except Timeout as error:
        report.problems.append(_no_coordinator_text(address, error))
        return True
    servers = _await_servers(coordinator, began_s + timeout_s)
    attempts = [functools.partial(_data_port_problem, server, coordinator) for server in servers]
    report.problems += filter(
        None, results_within(attempts, 2 * CONNECT_S + 1, "A server's name does not resolve.")
    )
    if report.problems:
        return True
    with create(timeout=max(began_s + timeout_s - time.monotonic(), timeout_s / 2)) as kv:
        lowlevel.job(kv).set_timeout(_CHECK_S)
        working = _check_workers_links(kv, own_address_toward(coordinator.host), address.host, report)
        report.dedicated_hosts = len({server["process"].partition(" on ")[2] for server in servers} - working)
        _check_servers_links(kv, coordinator, report)
        return kv.is_main


def _no_coordinator_text(address: Address, error: Timeout) -> str:
    cure = f"Start server 0 with --bind 0.0.0.0:{address.port}, and open that TCP port in its firewall."
    if loopback := address.misleading_loopback():
        cure = (
            f"Here, the name {address.host} resolves to the loopback address {loopback}. Correct /etc/hosts."
        )
    return f"On {socket.gethostname()}, {error}. {cure}"


def _await_servers(coordinator: Address, until_s: float) -> list[dict[str, Any]]:
    """The servers that have joined by then. Raises if the token or the version is not the coordinator's."""
    while True:
        status = fetch_status(coordinator, read_token())
        if "servers" not in (status["waiting_for"] or "") or time.monotonic() > until_s:
            return list(status["servers"])
        time.sleep(_POLL_S)


def _data_port_problem(server: dict[str, Any], coordinator: Address) -> str:
    address = Address.parse(server["address"])
    try:
        probe_data_port(address := address.beside(coordinator), CONNECT_S)
    except OSError as error:
        return (
            f"{socket.gethostname()} cannot connect to the server at {address} ({server['process']}): "
            f"{error.strerror or error}. Open TCP port {address.port} in its firewall, and fix that port "
            "with --data-port. If it is behind NAT, give it its public address with --advertise."
        )
    return ""


def _check_workers_links(kv: KVStore, own_address: str, name: str, report: CheckReport) -> set[str]:
    """Survey the workers' hosts, and return their names. Rank 0 makes the requests, and the others follow."""
    identities = [Identity(*one) for one in kv.all_gather_object(Identity.of_this_host(own_address))]
    nodes: dict[str, Node] = {}
    for rank, identity in enumerate(identities):
        nodes.setdefault(identity.machine, Node(rank, identity.hostname, identity))
    report.worker_hosts = len(nodes)
    with contextlib.closing(Prober(own_address)) as prober:

        def answer(requests: Mapping[int, Request]) -> dict[int, Any]:
            own = requests.get(kv.rank)
            results = kv.all_gather_object(own and prober.requests[own[0]](*own[1:]))
            return {rank: results[rank] for rank in requests}

        def ask(requests: Mapping[int, Request]) -> dict[int, Any]:
            return answer(kv.broadcast_object(requests))

        if kv.is_main:
            report.add_survey(
                Survey(ask, list(nodes.values()), Ports(0, "--hosts and --port {}")), [], [name]
            )
            kv.broadcast_object(None)
        else:
            while (requests := kv.broadcast_object(None)) is not None:
                answer(requests)
    return {identity.hostname for identity in identities}


def _check_servers_links(kv: KVStore, coordinator: Address, report: CheckReport) -> None:
    """Rank 0 times pulls from each server on another host. The status shows which server has taken a key."""

    def stored_bytes() -> Counter[str]:
        servers = fetch_status(coordinator, read_token())["servers"] if kv.is_main else ()
        return Counter({f"{one['address']} ({one['process']})": one["stored_bytes"] for one in servers})

    scope, before = kv.scope(lowlevel.numbered(kv, "check")), stored_bytes()
    keys: dict[str, list[int]] = {}
    for key in range(kv.broadcast_object(min(_KEYS_FOR_A_SERVER * len(before), _KEYS_MAX))):
        scope.init(key, np.frombuffer(os.urandom(_KEY_BYTES), np.int32))  # These cannot be packed.
        for server, _ in ((after := stored_bytes()) - before).most_common(1):
            keys.setdefault(server, []).append(key)
        before = after
        kv.barrier()
    remote = {
        server: own for server, own in keys.items() if not server.endswith(f" on {socket.gethostname()})")
    }
    each_s = min(_PULL_S, _PULLS_S_MAX / max(len(remote), 1))
    report.add_servers({server: _pull_bytes_per_s(scope, own, each_s) for server, own in remote.items()})
    kv.barrier()
    lowlevel.free(scope)


def _pull_bytes_per_s(kv: KVStore, keys: list[int], seconds: float) -> float:
    """The rate of the fastest of some pulls, after one that lets the window grow."""
    times_s: list[float] = []
    while len(times_s) < 2 or sum(times_s) < seconds:
        began_s = time.perf_counter()
        kv.pull(keys, out=[np.empty(_KEY_BYTES // 4, np.int32) for _ in keys])
        times_s.append(time.perf_counter() - began_s)
    return len(keys) * _KEY_BYTES / min(times_s[1:])
