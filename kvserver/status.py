"""Asking a coordinator how its job is doing, and showing the answer."""

from typing import Any

from kvserver.errors import KVStoreError, ServerLost, Timeout
from kvserver.limits import HEARTBEAT_TIMEOUT_S
from kvserver.transport.address import Address
from kvserver.transport.auth import CurveKeys
from kvserver.transport.control import Dialer
from kvserver.transport.loop import Loop
from kvserver.transport.reach import knock
from kvserver.wire.control import AskStatus, Control, Status


def fetch_status(address: Address, token: str, timeout_s: float = HEARTBEAT_TIMEOUT_S) -> dict[str, Any]:
    try:
        coordinator = knock(address, timeout_s).coordinator
    except OSError as error:
        raise ServerLost(f"no coordinator answers at {address}: {error.strerror or error}") from None
    outcomes: list[Control | KVStoreError] = []
    keys = CurveKeys.derive(token)
    late = Timeout(f"the coordinator at {address} did not answer within {timeout_s:g} s")
    with Loop(lambda: None) as loop:
        loop.every(timeout_s, lambda _: outcomes.append(late))
        dialer = Dialer(loop, coordinator, keys, timeout_s, outcomes.append, outcomes.append)
        dialer.send(AskStatus())
        loop.run(until=lambda: bool(outcomes))
    if isinstance(outcomes[0], KVStoreError):
        raise outcomes[0]
    assert isinstance(outcomes[0], Status)
    assert dialer.terms is not None
    return {**outcomes[0].job, "encrypted": dialer.terms.encrypted}


def status_text(job: dict[str, Any]) -> str:
    headline = f"{job['state']}, {job['keys']:,} keys"
    if job["encrypted"]:
        headline += ", encrypted"
    if job["waiting_for"]:
        headline += f", waiting for {job['waiting_for']}"
    if job["error"]:
        headline += f": {job['error']}"
    workers = [["rank", "process", "sent", "received", "waiting for"]] + [
        [
            _number(one["rank"]),
            one["process"],
            *_traffic(one),
            one["waiting_for"] or ("" if one["present"] else "(gone)"),
        ]
        for one in job["workers"]
    ]
    servers = [["server", "process", "sent", "received", "stores", "address"]] + [
        [
            _number(one["index"]),
            one["process"],
            *_traffic(one),
            _megabytes(one["stored_bytes"]),
            one["address"],
        ]
        for one in job["servers"]
    ]
    lines = [headline, "", *_table(workers), "", *_table(servers)]
    # Keys and host names are users' text, and must not steer the terminal.
    return "\n".join("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in lines)


def _number(number: int | None) -> str:
    return "-" if number is None else str(number)


def _megabytes(count: int) -> str:
    return f"{count / 1e6:,.1f} MB"


def _traffic(member: dict[str, Any]) -> list[str]:
    return [_megabytes(member["sent_bytes"]), _megabytes(member["received_bytes"])]


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
