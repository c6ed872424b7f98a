"""Records a worker's transfers and a server's work as timeline spans."""

import math
import time
from dataclasses import dataclass

from kvserver.core.names import key_text
from kvserver.core.worker.operations import Operation
from kvserver.core.worker.requests import Request
from kvserver.limits import CHUNK_VALUES, JOINS_MAX, PAGE_VALUES
from kvserver.observe.timeline import Timeline
from kvserver.wire.data import Open, Push

FIRST_WORKER = 1
FIRST_SERVER = FIRST_WORKER + JOINS_MAX
"""The process numbers at which workers and servers begin in a timeline."""


@dataclass(slots=True)
class _Times:
    submitted_s: float
    priority: float
    sent_s: float = math.inf
    delivered_s: float = math.inf
    answered_s: float = math.inf


class TransferTracer:
    """Records a track for each key. Each operation goes through "queued", "push", "round" and "pull".

    Results for the start of a large key arrive while its end is still being sent. That time counts as "push".
    """

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._open: dict[Operation, _Times] = {}

    def submitted(self, operations: list[Operation]) -> None:
        now_s = time.monotonic()
        self._open.update((operation, _Times(now_s, operation.priority)) for operation in operations)

    def sent(self, request: Request) -> None:
        now_s = time.monotonic()
        for operation in request.operations:
            if times := self._open.get(operation):
                times.sent_s = min(times.sent_s, now_s)

    def delivered(self, request: Request) -> None:
        now_s = time.monotonic()
        for operation in request.operations:
            if not operation.undelivered and (times := self._open.get(operation)):
                times.delivered_s = now_s

    def answered(self, request: Request) -> None:
        now_s = time.monotonic()
        for operation in request.operations:
            if times := self._open.get(operation):
                times.answered_s = min(times.answered_s, now_s)
                if operation.finished:
                    self._draw(operation, self._open.pop(operation), now_s)

    def _draw(self, operation: Operation, times: _Times, now_s: float) -> None:
        key, sent_s = operation.key, min(times.sent_s, now_s)
        delivered_s = sent_s if operation.op is None else min(times.delivered_s, now_s)
        answered_s = max(times.answered_s, delivered_s)
        track, details = str(key), {
            "round": operation.clock or operation.round,
            # JSON has no infinity, which is the priority of `all_reduce`.
            "priority": times.priority if math.isfinite(times.priority) else str(times.priority),
            "key_bytes": key.size * key.dtype.itemsize,
        }  # fmt: skip
        self._timeline.add(track, "queued", times.submitted_s, sent_s, **details)
        if operation.op is not None:
            self._timeline.add(track, "push", sent_s, delivered_s, **details)
        self._timeline.add(track, "round", delivered_s, answered_s, **details)
        self._timeline.add(track, "pull", answered_s, now_s, **details)


class ShardTracer:
    """Records one track, with a span for each slice summed. A round's last span includes the update."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._since_s = 0.0

    def working(self) -> None:
        self._since_s = time.monotonic()

    def added(self, sender: int, push: Push, segment: Open) -> None:
        now_s = time.monotonic()
        page = segment.size == PAGE_VALUES and math.prod(segment.key.shape) <= CHUNK_VALUES
        name = "small keys" if page else key_text(segment.scope, segment.key.name)
        details = {"sender": sender, "round": push.clock or push.round, "bytes": len(push.data or b"")}
        self._timeline.add("work", name, self._since_s, now_s, **details)
        self._since_s = time.monotonic()
