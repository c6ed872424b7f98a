"""Writes the timeline that `KV_TRACE` turns on: a file of JSON trace events, which Perfetto opens.

All processes of a job append to one file, under a lock, and leave it valid JSON after each write. So there is
nothing to merge, and a job that is killed leaves a timeline too. Each process converts its times to the
coordinator's clock.
"""

import contextlib
import fcntl
import json
import logging
import math
import os
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any

from kvserver.environment import setting
from kvserver.errors import KVStoreError
from kvserver.limits import MIB, SHUTDOWN_GRACE_S
from kvserver.wire.control import AskClock, Clock

logger = logging.getLogger("kvserver")

TRACE_BYTES_MAX = 256 * MIB
_SPANS_BUFFERED_MAX = 500_000
_WRITE_S = 0.5
_LOCK_POLL_S = 0.005
_END = b"\n]\n"
# Two quartz clocks drift apart by less than this, in seconds a second.
_DRIFT = 1e-4
# This many clock readings are taken back to back at the start, while the links are still idle.
_FIRST_READINGS = 8
_MICROSECONDS = 1e6


class Offset:
    """Estimates what to add to our clock to get a peer's.

    Each reading bounds the offset, because the peer read its clock between our request and its reply.
    """

    def __init__(self) -> None:
        self.readings = 0
        self._low_s, self._high_s, self._last_s = -math.inf, math.inf, 0.0

    def add(self, asked_s: float, theirs_s: float, answered_s: float) -> None:
        slack_s = _DRIFT * (answered_s - self._last_s)
        low_s, high_s = theirs_s - answered_s, theirs_s - asked_s
        self._low_s, self._high_s = max(self._low_s - slack_s, low_s), min(self._high_s + slack_s, high_s)
        if self._low_s > self._high_s:
            self._low_s, self._high_s = low_s, high_s
        self.readings, self._last_s = self.readings + 1, answered_s

    @property
    def seconds(self) -> float:
        """Exactly 0 if the two can be the same clock, as they are on one host."""
        low_s, high_s = self._low_s, self._high_s
        return 0.0 if low_s <= 0 <= high_s else (low_s + high_s) / 2


class JobClock:
    """The coordinator's clock, which all times in a timeline refer to. Its start time names the file."""

    def __init__(self) -> None:
        self._began_s, self._began_unix_us = time.monotonic(), time.time_ns() // 1000

    def read(self, question: AskClock) -> Clock:
        return Clock(question.asked_s, time.monotonic(), self._began_s, self._began_unix_us)


class Timeline:
    """One process's part of the timeline. Any thread may add spans; a background thread writes them."""

    @classmethod
    def if_wanted(cls) -> "Timeline | None":
        folder = setting("KV_TRACE")
        return cls(Path(os.path.expanduser(folder))) if folder else None

    def __init__(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._folder = folder.absolute()
        except OSError as error:
            raise KVStoreError(
                f"KV_TRACE: cannot make the folder {str(folder)!r}: {error.strerror}"
            ) from None
        self._spans: deque[tuple[str, str, float, float, dict[str, Any]]] = deque()
        self._process: tuple[int, str] | None = None
        self._tracks: dict[str, tuple[int, float]] = {}
        """By name: the track's number, and the end of its last span."""
        self._unwritten: list[str] = []
        self._offset = Offset()
        self._clock: Clock | None = None
        self._stopped = False
        self._closing = threading.Event()
        self._writer = threading.Thread(target=self._keep_writing, name="kvserver-timeline", daemon=True)

    def begin(self, number: int, name: str) -> None:
        """Start writing, once the job has started. `number` must be unique among the job's processes."""
        self._process = number, name
        self._writer.start()

    def ask_clock(self) -> AskClock:
        return AskClock(time.monotonic())

    def set_clock(self, clock: Clock) -> bool:
        """Record the coordinator's reply, and return whether to ask again at once."""
        self._offset.add(clock.asked_s, clock.now_s, time.monotonic())
        self._clock = clock
        return self._offset.readings < _FIRST_READINGS

    def add(self, track: str, name: str, start_s: float, end_s: float, **details: Any) -> None:
        """Add a span. Any part that overlaps the previous span on its track is left out."""
        if len(self._spans) >= _SPANS_BUFFERED_MAX:
            self._stop("it cannot be written as fast as it grows")
        elif not self._stopped:
            self._spans.append((track, name, start_s, end_s, details))

    def close(self) -> None:
        self._closing.set()
        if self._writer.is_alive():
            self._writer.join(2 * SHUTDOWN_GRACE_S)

    def _stop(self, reason: str) -> None:
        if not self._stopped:
            self._stopped = True
            logger.warning("the timeline in %r ends here: %s", str(self._folder), reason)

    def _keep_writing(self) -> None:
        assert self._process is not None
        number, name = self._process
        self._name(number, 0, "process", name)
        closing = False
        while not (closing or self._stopped):
            closing = self._closing.wait(_WRITE_S)
            if self._clock is not None:
                self._format(number, self._offset.seconds - self._clock.began_s)
                try:
                    self._write(self._folder / _file_name(self._clock))
                except OSError as error:
                    self._stop(error.strerror or str(error))
        self._spans.clear()

    def _format(self, process: int, shift_s: float) -> None:
        for _ in range(len(self._spans)):
            track, name, start_s, end_s, details = self._spans.popleft()
            if track not in self._tracks:
                self._tracks[track] = len(self._tracks) + 1, -math.inf
                self._name(process, len(self._tracks), "thread", track)
            number, free_us = self._tracks[track]
            start_us = max(round((start_s + shift_s) * _MICROSECONDS), free_us)
            end_us = max(round((end_s + shift_s) * _MICROSECONDS), start_us)
            self._tracks[track] = number, end_us
            self._event("X", process, number, name, details, ts=start_us, dur=end_us - start_us)

    def _name(self, process: int, track: int, kind: str, name: str) -> None:
        self._event("M", process, track, f"{kind}_name", {"name": name})

    def _event(self, kind: str, process: int, track: int, name: str, args: object, **times: float) -> None:
        # Perfetto takes a thread's number to be unique among all processes.
        thread = (process + track * 100_003) % (2**31 - 1)
        event = {"ph": kind, "pid": process, "tid": thread, "name": name, **times, "args": args}
        self._unwritten.append(json.dumps(event, separators=(",", ":")))

    def _write(self, path: Path) -> None:
        if not self._unwritten:
            return
        events, self._unwritten = self._unwritten, []
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            _lock(descriptor)
            size = os.fstat(descriptor).st_size
            text, place = (",\n" if size else "[\n") + ",\n".join(events), max(size - len(_END), 0)
            fits = len(text) <= (room := TRACE_BYTES_MAX - place - len(_END))
            if fits or (text := text[: max(text.rfind(",\n", 0, room), 0)]):
                data = text.encode() + _END
                if os.pwrite(descriptor, data, place) < len(data):
                    os.ftruncate(descriptor, size)
                    os.pwrite(descriptor, _END if size else b"", place)
                    raise OSError("the disk is full")
            if not fits:
                raise OSError(f"it has reached its limit of {TRACE_BYTES_MAX:,} bytes")
        finally:
            # A child that was forked meanwhile would keep the lock beyond our `close`.
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


def _file_name(clock: Clock) -> str:
    seconds, microseconds = divmod(clock.began_unix_us, 10**6)
    return f"trace-{time.strftime('%Y%m%d-%H%M%S', time.gmtime(seconds))}-{microseconds:06d}.json"


def _lock(descriptor: int) -> None:
    """Lock the file, with a timeout, since the process that holds the lock may be frozen."""
    deadline_s = time.monotonic() + 15 * SHUTDOWN_GRACE_S
    while True:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline_s:
                raise OSError("another process keeps it locked") from None
            time.sleep(_LOCK_POLL_S)
