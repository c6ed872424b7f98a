"""Chooses how many shards a server has. Each is a process that holds part of its keys."""

import contextlib
import math
from pathlib import Path

from kvserver.environment import setting
from kvserver.errors import Mismatch
from kvserver.launch.processes import cores
from kvserver.limits import SHARDS_MAX

# A shard keeps two cores busy, one in Python and one in ZeroMQ, and half of the cores may be the workers'.
_CORES_PER_SHARD = 4
_MBIT_PER_SHARD = 5000
# Assumed when no card reports a speed. Most virtual network cards do not.
_UNKNOWN_MBIT = 10_000
_CHOSEN_MAX = 8


def shards_asked_for() -> int | None:
    text = setting("KV_SHARDS")
    if text and not (text.isdecimal() and 1 <= int(text) <= SHARDS_MAX):
        raise Mismatch(f"KV_SHARDS must be a whole number from 1 to {SHARDS_MAX}, not {text!r}")
    return int(text) if text else None


def shards_for(cores: int, link_mbit: int) -> int:
    return max(1, min(cores // _CORES_PER_SHARD, math.ceil(link_mbit / _MBIT_PER_SHARD), _CHOSEN_MAX))


def shards_for_this_machine(servers: int = 1) -> int:
    """The default number of shards for each server, when `servers` servers share this machine."""
    return shards_for(cores() // servers, link_mbit())


def link_mbit(cards: Path = Path("/sys/class/net")) -> int:
    """The speed of the fastest network card. Bridges and the like, which make up a speed, are skipped."""
    speeds = []
    for device in cards.glob("*/device"):
        with contextlib.suppress(OSError, ValueError):
            speeds.append(int(device.with_name("speed").read_text()))
    return max((speed for speed in speeds if speed > 0), default=_UNKNOWN_MBIT)
