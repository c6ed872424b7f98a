"""Formats a job's status as plain text: a headline and two tables."""

from typing import Any

from kvserver.observe.stats import packing_ratio, size_text

JobStatus = dict[str, Any]
Rows = list[list[str]]
"""The first row holds the column titles."""

_USE_TITLES = "sent", "received", "out/s", "in/s", "memory", "packed"


def status_text(job: JobStatus) -> str:
    return "\n".join([headline(job), "", *aligned(worker_rows(job)), "", *aligned(server_rows(job))])


def headline(job: JobStatus) -> str:
    parts = [job["state"], f"{job['keys']:,} key{'s' * (job['keys'] != 1)}"]
    if job["clients"]:
        parts.append(f"{job['clients']:,} client{'s' * (job['clients'] != 1)}")
    if job["encrypted"]:
        parts.append("encrypted")
    if job["replicas"] > 1:
        parts.append(f"{job['replicas']} replicas")
    if job["failovers"]:
        parts.append(f"{job['failovers']:,} failover{'s' * (job['failovers'] != 1)}")
    if job["unprotected_bytes"]:
        parts.append(f"{size_text(job['unprotected_bytes'])} without a copy")
    if job["moving_bytes"]:
        parts.append(f"copying or moving {size_text(job['moving_bytes'])}")
    if job["snapshot_age_s"] is not None:
        parts.append(f"last snapshot {job['snapshot_age_s']:,.0f} s ago")
    if job["snapshot_error"]:
        parts.append(job["snapshot_error"])
    if job["waiting_for"]:
        parts.append(f"waiting for {job['waiting_for']}")
    if job["straggler"] is not None:
        parts.append(f"the straggler is rank {job['straggler']}")
    return printable(", ".join(parts) + (f": {job['error']}" if job["error"] else ""))


def worker_rows(job: JobStatus) -> Rows:
    titles = ["rank", "process", "step", "round", *_USE_TITLES, "waits", "awaited", "waiting for"]
    return [titles] + [
        [
            _number(one["rank"]),
            printable(one["process"]),
            str(one["step"]),
            str(one["round"]),
            *_use(one),
            f"{one['waiting_share']:.0%}",
            f"{one['awaited_share']:.0%}",
            printable(one["waiting_for"] or ("" if one["present"] else "(gone)")),
        ]
        for one in job["workers"]
    ]


def server_rows(job: JobStatus) -> Rows:
    stored_bytes = sum(one["stored_bytes"] for one in job["servers"])
    has_copies = job["replicas"] > 1
    titles = ["server", "process", "shards", *_USE_TITLES, "stores", "share", *["copies"] * has_copies]
    return [[*titles, "address"]] + [
        [
            _number(one["index"]),
            printable(one["process"]),
            str(one["shards"]),
            *_use(one),
            size_text(one["stored_bytes"]),
            f"{one['stored_bytes'] / max(stored_bytes, 1):.0%}",
            *[size_text(one["copied_bytes"])] * has_copies,
            printable(one["address"]) + " (leaving)" * one["leaving"],
        ]
        for one in job["servers"]
    ]


def _use(member: dict[str, Any]) -> list[str]:
    fields = "sent_bytes", "received_bytes", "sent_bytes_per_s", "received_bytes_per_s", "memory_bytes"
    packed = packing_ratio(member["sent_bytes"], member["received_bytes"], member["saved_bytes"])
    return [*(size_text(member[field]) for field in fields), f"{packed:.0%}"]


def _number(number: int | None) -> str:
    return "-" if number is None else str(number)


def printable(text: str) -> str:
    """Escape control characters. Keys and host names come from users, and must not control the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def aligned(rows: Rows) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
