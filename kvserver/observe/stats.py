"""Measures where a worker's time goes in each step, and suggests what would make it faster."""

from dataclasses import dataclass
from typing import NamedTuple

from kvserver.core.worker.operations import Call, Key

_CAUSES_MAX = 4096
_CAUSES_LISTED = 10
_CAUSES_SUMMARISED = 3
# Below this share of a step, a wait is not worth a user's effort.
_WAIT_SHARE_MIN = 0.05
_LINK_LOAD_RATIO_MIN = 1.1
# Above this, encoding takes a core about as long as sending the values as they are.
_COMPRESSION_BYTES_PER_S_MAX = 400e6

Cause = tuple[Key | str, int]
"""What a wait was for: a text, or the first unfinished key of a call and the number of its other keys."""


@dataclass(frozen=True)
class Stats:
    """A worker's means for one step or, if `steps` is 0, its totals. `str()` gives the `summary`."""

    rank: int
    steps: int
    step_s: float
    compute_s: float
    """The part of `step_s` that is not `wait_s`."""
    wait_s: float
    """Time that the training thread was blocked in the store: what overlap with compute did not hide."""
    wait_sending_s: float
    """The part of `wait_s` in which this worker's own pushes were still under way."""
    link_use: float
    """The fraction of the step in which this worker's pushes were under way."""
    sent_bytes: float
    received_bytes: float
    longest_waits: tuple[tuple[str, float], ...]
    """What was waited for, and for how many seconds, the longest first."""
    advice: str
    clip_steps: int = 0
    """How many steps used `model.clip_grad_norm_`. Unlike the means, this includes the first step."""
    clip_waits: int = 0
    """How many of those had to wait for all gradients."""
    packing_ratio: float = 1.0
    """The share of `sent_bytes` and `received_bytes` that was left to move after packing without loss."""

    def summary(self) -> str:
        """One paragraph: where the time goes, and what would help."""
        period = (
            f"over {self.steps:,} step{'s' * (self.steps != 1)}: a step takes"
            if self.steps
            else "with no step ended (see kv.next_step): so far"
        )
        waits = ", ".join(f"{what} ({_time(s)})" for what, s in self.longest_waits[:_CAUSES_SUMMARISED])
        packed = f", packed into {self.packing_ratio:.0%} of that" if self.packing_ratio < 0.995 else ""
        return (
            f"Rank {self.rank}, {period} {_time(self.step_s)}, of which {_time(self.compute_s)} is compute "
            f"and {_time(self.wait_s)} ({_ratio(self.wait_s, self.step_s):.0%}) exposed wait. It sends "
            f"{size_text(self.sent_bytes)} and receives {size_text(self.received_bytes)}{packed}, and its "
            f"link is in use {self.link_use:.0%} of the time. "
            f"{f'It waits longest for {waits}. ' if waits else ''}{self._clipping()}{self.advice}"
        )

    def _clipping(self) -> str:
        if not self.clip_steps:
            return ""
        return f"Clipping had to wait for all gradients in {self.clip_waits:,} of {self.clip_steps:,} steps. "

    __str__ = summary


class Totals(NamedTuple):
    """A worker's counters at one moment."""

    now_s: float
    sending_s: float
    sent_bytes: int
    received_bytes: int
    saved_bytes: int = 0


class Setup(NamedTuple):
    rank: int
    workers: int
    link_load_ratio: float
    host_workers: int
    """How many send a share each of the host's sums."""
    compressed: bool


class _Period:
    def __init__(self, began: Totals) -> None:
        self.began = self.ended = began
        self.steps = 0
        self.wait_sending_s = 0.0
        self.waits_s: dict[Cause, float] = {}

    def add_wait(self, cause: Cause, wait_s: float) -> None:
        if cause not in self.waits_s and len(self.waits_s) >= _CAUSES_MAX:
            cause = "other keys", 0
        self.waits_s[cause] = self.waits_s.get(cause, 0.0) + wait_s


class Meter:
    """Accumulates a worker's statistics. The caller supplies the times and does the locking."""

    def __init__(self, totals: Totals) -> None:
        self.reset(totals)
        self._warmup_steps = 1

    def reset(self, totals: Totals) -> None:
        self._finished, self._open = _Period(totals), _Period(totals)
        self._warmup_steps = self._clip_steps = self._clip_waits = 0

    def clipped(self, waited: bool) -> None:
        self._clip_steps += 1
        self._clip_waits += waited

    def waited(self, cause: Cause, wait_s: float, sending_s: float) -> None:
        self._open.add_wait(cause, wait_s)
        self._open.wait_sending_s += min(sending_s, wait_s)

    def stepped(self, totals: Totals) -> None:
        """End a step. The first includes the job's setup, so it is dropped once there is a second."""
        step, self._open = self._open, _Period(totals)
        if self._finished.steps == self._warmup_steps:
            self._finished, self._warmup_steps = _Period(step.began), 0
        finished = self._finished
        finished.ended, finished.steps = totals, finished.steps + 1
        finished.wait_sending_s += step.wait_sending_s
        for cause, wait_s in step.waits_s.items():
            finished.add_wait(cause, wait_s)

    def stats(self, totals: Totals, setup: Setup) -> Stats:
        period = self._finished if self._finished.steps else self._open
        ended = period.ended if period.steps else totals
        steps = max(period.steps, 1)
        step_s, sending_s, sent, received, saved = (
            (end - start) / steps for start, end in zip(period.began, ended, strict=True)
        )
        wait_s = min(sum(period.waits_s.values()) / steps, step_s)
        wait_sending_s = min(period.wait_sending_s / steps, wait_s)
        longest = sorted(period.waits_s.items(), key=lambda item: -item[1])[:_CAUSES_LISTED]
        packed = packing_ratio(sent, received, saved)
        sent_bytes_per_s = _ratio(sent * packed, sending_s)
        return Stats(
            rank=setup.rank,
            steps=period.steps,
            step_s=step_s,
            compute_s=step_s - wait_s,
            wait_s=wait_s,
            wait_sending_s=wait_sending_s,
            link_use=min(_ratio(sending_s, step_s), 1.0),
            sent_bytes=sent,
            received_bytes=received,
            longest_waits=tuple((cause_text(cause), total_s / steps) for cause, total_s in longest),
            advice=advise(setup, _ratio(wait_s, step_s), _ratio(wait_sending_s, wait_s), sent_bytes_per_s),
            clip_steps=self._clip_steps,
            clip_waits=self._clip_waits,
            packing_ratio=packed,
        )


def cause_of(call: Call) -> Cause:
    if not (operations := call.operations):
        return call.text, 0
    awaited = next((operation for operation in operations if not operation.finished), operations[-1])
    return awaited.key, len(operations) - 1


def cause_text(cause: Cause) -> str:
    return f"{cause[0]} and {cause[1]:,} more" if cause[1] else str(cause[0])


def advise(setup: Setup, wait_share: float, sending_share: float, bytes_per_s: float) -> str:
    """`sending_share` is the part of the wait in which pushes were under way, at `bytes_per_s`."""
    if wait_share < _WAIT_SHARE_MIN:
        return "The transfers are hidden, so neither more servers nor compression would help."
    if sending_share < 0.5:
        whom = "a slower worker (`kvserver status` names it), " * (setup.workers > 1)
        return (
            f"For most of the wait it has nothing left to send: it waits for {whom}the servers' work or "
            "their replies. More servers or compression would help only with those last two."
        )
    if not setup.link_load_ratio:
        return (
            "The job is on one host, where copying and adding are the limit: compression would not help, "
            "and more servers only if cores are idle."
        )
    bytes_per_s *= setup.host_workers
    limit = f"The network is the limit, at {size_text(bytes_per_s)}/s."
    servers = (
        f"More servers, on hosts of their own, would help: transfers could be up to "
        f"{setup.link_load_ratio:.1f} times as fast."
        if setup.link_load_ratio >= _LINK_LOAD_RATIO_MIN
        else "More servers would not help, since the workers' own links are the busiest."
    )
    if setup.compressed:
        compression = "Compression is on already; fewer bits, or more compute for each step, would help."
    elif bytes_per_s > _COMPRESSION_BYTES_PER_S_MAX:
        compression = "At this rate compression may cost more time than it saves."
    else:
        compression = "Compression would help: see kv.set_gradient_compression."
    return f"{limit} {servers} {compression}"


def packing_ratio(sent_bytes: float, received_bytes: float, saved_bytes: float) -> float:
    return max(1 - _ratio(saved_bytes, sent_bytes + received_bytes), 0.0)


def size_text(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count:.0f} B"


def _time(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1000:.{0 if seconds >= 0.01 else 1}f} ms"


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole > 0 else 0.0
