"""Serves Prometheus metrics. Import it only on use, since it slows a server's start noticeably."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvserver.errors import KVStoreError
from kvserver.transport.address import Address

# Each metric's name, its field in a status row, and its help. Names that end in `_total` are counters.
_OF_MEMBERS = (
    ("sent_bytes_total", "sent_bytes", "Payload sent."),
    ("received_bytes_total", "received_bytes", "Payload received."),
    ("saved_bytes_total", "saved_bytes", "Payload that packing saved, in both directions."),
    ("memory_bytes", "memory_bytes", "Resident memory."),
    ("up", "present", "1 while it is in the job."),
)
_OF_WORKERS = (
    ("step", "step", "Its kv.step."),
    ("round", "round", "The highest round that it has pushed."),
    ("wait_seconds_total", "waited_s", "Time for which its training thread was blocked in the store."),
    ("awaited_ratio", "awaited_share", "The share of recent probes that found others waiting for it."),
)
_OF_SERVERS = (
    ("stored_bytes", "stored_bytes", "The values that it holds as their primary."),
    ("copied_bytes", "copied_bytes", "The values that it holds copies of."),
)
_OF_JOB = (
    ("keys", "keys", "Keys in the job."),
    ("generation", "generation", "Changes of the workers."),
    ("replicas", "replicas", "On how many servers each value is to be."),
    ("failovers_total", "failovers", "Lost servers whose copies took over."),
    ("unprotected_bytes", "unprotected_bytes", "Values that lack a complete copy."),
    ("moving_bytes", "moving_bytes", "Values that are being copied or moved."),
)


class Metrics(Collector):
    """Serves the figures that it was last given, from threads that never touch the server's state."""

    def __init__(self, address: Address) -> None:
        self._figures: tuple[int, int, dict[str, Any] | None] | None = None
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        try:
            self._http, _ = start_http_server(address.port, address.resolve().host, registry)
        except OSError as error:
            raise KVStoreError(f"cannot serve metrics on {address}: {error.strerror or error}") from None
        self.address = Address(address.host, self._http.server_port)

    def update(self, sent_bytes: int, received_bytes: int, job: dict[str, Any] | None) -> None:
        """Set the figures to serve. `job` is the job's status on the coordinator, and None elsewhere."""
        self._figures = sent_bytes, received_bytes, job

    def close(self) -> None:
        self._http.shutdown()
        self._http.server_close()

    def collect(self) -> Iterator[Metric]:
        if self._figures is None:
            return
        sent_bytes, received_bytes, job = self._figures
        yield CounterMetricFamily("kvserver_sent_bytes", "Payload that this server sent.", sent_bytes)
        yield CounterMetricFamily("kvserver_received_bytes", "Payload that it received.", received_bytes)
        if job is None:
            return
        state = GaugeMetricFamily("kvserver_job_state", "1 for the job's present state.", labels=["state"])
        state.add_metric([job["state"]], 1)
        yield state
        for name, field, text in _OF_JOB:
            yield _kind(name)(f"kvserver_job_{name}", text, job[field])
        if (age_s := job["snapshot_age_s"]) is not None:
            yield GaugeMetricFamily("kvserver_snapshot_age_seconds", "Since the keys were last saved.", age_s)
            is_failing = job["snapshot_error"] is not None
            yield GaugeMetricFamily(
                "kvserver_snapshot_failed", "1 if the last write to the disk failed.", is_failing
            )
        straggler = -1 if job["straggler"] is None else job["straggler"]
        yield GaugeMetricFamily("kvserver_job_straggler", "The rank that holds others up, or -1.", straggler)
        for role, label, table in (("worker", "rank", _OF_WORKERS), ("server", "index", _OF_SERVERS)):
            for name, field, text in (*_OF_MEMBERS, *table):
                family = _kind(name)(f"kvserver_{role}_{name}", text, labels=[label])
                for row in job[f"{role}s"]:
                    if row[label] is not None:
                        family.add_metric([str(row[label])], float(row[field]))
                yield family


def _kind(name: str) -> type[CounterMetricFamily | GaugeMetricFamily]:
    return CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
