"""Starts a server's extra shard processes. Each holds part of its keys, and joins the job like the first."""

import contextlib
import math
import subprocess
from pathlib import Path

from kvserver.environment import setting
from kvserver.errors import Mismatch
from kvserver.launch.processes import SERVE, Children, Process, cores, wait_all
from kvserver.limits import SHARDS_MAX, SHUTDOWN_GRACE_S
from kvserver.settings import Settings
from kvserver.transport.address import Address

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


class Shards(contextlib.ExitStack):
    """The extra shard processes. They end with the `with` statement, or when this process is killed."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        self._processes: list[Process] = []

    def start(self, coordinator: Address, data: Address) -> None:
        """Start the other shards. `data` is the first one's address. With a fixed port, they use the next."""
        settings = self._settings
        group, _, shards, _ = settings.shard_of
        if shards == 1:
            return
        children = Children()
        self.callback(children.close, SHUTDOWN_GRACE_S)
        self.callback(wait_all, self._processes, SHUTDOWN_GRACE_S)
        flags = ["--quiet", f"--join={coordinator}", f"--updater={settings.updater}"]
        flags += [f"--timeout={settings.timeout_s}", f"--heartbeat-timeout={settings.heartbeat_timeout_s}"]
        flags += ["--encrypt"] * bool(settings.encrypt) + ["--outlast-sigterm"] * settings.outlasts_sigterm
        for shard in range(1, shards):
            own = [f"--bind={Address(data.host, settings.chosen_port and data.port + shard)}"]
            own += ["--shard-of", group, str(shard), str(shards), str(int(settings.join is None))]
            if public := settings.advertise:
                own.append(
                    f"--advertise={Address(public.host, public.port + shard) if public.port else public.host}"
                )
            self._processes.append(
                children.start(
                    [*SERVE, *flags, *own],
                    {"KV_TOKEN": settings.token},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                )
            )

    def startup_failure(self) -> str:
        failed = [shard for shard, process in enumerate(self._processes, 1) if process.poll()]
        return f"lost its shard {failed[0]} before the job had begun" if failed else ""
