"""Reads lists of hosts as Open MPI, MPICH, DeepSpeed, Horovod and PBS write them, and spreads workers."""

import ipaddress
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from kvserver.errors import Mismatch
from kvserver.limits import MIB, WORKERS_MAX

Slots = dict[str, int | None]
"""For each host, as ssh knows it, how many workers it has room for. None if that was not said."""

_FILE_CHARS_MAX = MIB
_HOST = re.compile(
    r"(?P<user>\w[\w.@-]*@)?(?:\[(?P<v6>[0-9a-fA-F:.]+)\]|(?P<name>\w[\w.-]*))(?::(?P<slots>[0-9]+))?"
)
_SLOTS_KEYS = ("slots", "count", "cpu")
_LIMIT_KEYS = ("max_slots", "max-slots")
_USER_KEYS = ("user", "username")
_SSH_PORT = 22
# No host has more workers than this, so a larger number after a colon is a port.
_SLOTS_AFTER_COLON_MAX = 512


def parse_hosts(text: str) -> Slots:
    """Parse `a,b` or `a:4,b:4`."""
    return _collect((entry, "") for entry in re.split(r"[,\s]+", text) if entry)


def read_hostfile(path: str) -> Slots:
    try:
        with Path(os.path.expanduser(path)).open(encoding="utf-8-sig") as file:
            text = file.read(_FILE_CHARS_MAX + 1)
    except OSError as error:
        raise Mismatch(f"cannot read the host file {path!r}: {error.strerror}") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise Mismatch(f"the host file {path!r} is not UTF-8 text. Save it as UTF-8.")
    if len(text) > _FILE_CHARS_MAX:
        raise Mismatch(f"the host file {path!r} is too long: it may have {_FILE_CHARS_MAX:,} characters")
    lines = ((line.partition("#")[0].strip(), number) for number, line in enumerate(text.splitlines(), 1))
    return _collect((entry, f"{path}, line {number}: ") for entry, number in lines if entry)


def spread_workers(slots: Mapping[str, int | None], workers: int | None) -> dict[str, int]:
    """Each host's workers. Slots are filled in order, and hosts without any share the rest evenly.

    Without a number of `workers`, every slot gets one, and so does every host without slots.
    """
    open_hosts = [host for host, count in slots.items() if count is None]
    room = sum(filter(None, slots.values()))
    left = room + len(open_hosts) if workers is None else workers
    if left > WORKERS_MAX:
        raise Mismatch(f"the hosts have {left:,} slots, and a job has at most {WORKERS_MAX:,} workers")
    if left > room and not open_hosts:
        raise Mismatch(f"--workers asks for {left} workers, but the hosts have only {room} slots")
    each, extra = divmod(max(left - room, 0), len(open_hosts) or 1)
    counts = {}
    for host, count in slots.items():
        counts[host] = min(each + (open_hosts.index(host) < extra) if count is None else count, left)
        left -= counts[host]
    return {host: count for host, count in counts.items() if count}


def _collect(entries: Iterable[tuple[str, str]]) -> Slots:
    """A host that is listed again gains slots: one, unless the entry says how many."""
    hosts: Slots = {}
    for entry, where in entries:
        try:
            host, slots = _parse_entry(entry)
        except ValueError as error:
            raise Mismatch(f"{where}{error}") from None
        hosts[host] = (
            sum(1 if one is None else one for one in (hosts[host], slots)) if host in hosts else slots
        )
    if all(slots == 0 for slots in hosts.values()):
        raise Mismatch("the list names no host" + " that has a slot" * bool(hosts))
    return {host: slots for host, slots in hosts.items() if slots != 0}


def _parse_entry(entry: str) -> tuple[str, int | None]:
    first, *words = re.sub(r"\s*([=:])\s*", r"\1", entry).split()
    host, slots = _parse_host(first)
    limit = None
    for word in words:
        key, _, value = word.partition("=")
        if key.lower() in _USER_KEYS:
            host, _ = _parse_host(f"{value}@{f'[{host}]' if ':' in host else host}")
        elif key.lower() in _SLOTS_KEYS and slots is None:
            slots = _count(word, value)
        elif key.lower() in _LIMIT_KEYS:
            limit = _count(word, value)
        else:
            raise ValueError(f"{word!r} is not understood. Write one host on each line, as in: node1 slots=8")
    return host, limit if slots is None else slots


def _parse_host(text: str) -> tuple[str, int | None]:
    if text.count(":") > 1 and "[" not in text:
        user, at, address = text.rpartition("@")
        text = f"{user}{at}[{ipaddress.ip_address(address)}]"
    if not (match := _HOST.fullmatch(text)):
        cure = "List each host by itself." if "[" in text else "Write HOST, USER@HOST or HOST:SLOTS."
        raise ValueError(f"{text!r} is not a host. {cure}")
    slots = None if match["slots"] is None else _count(text, match["slots"])
    if slots and (slots == _SSH_PORT or slots > _SLOTS_AFTER_COLON_MAX):
        raise ValueError(
            f"in {text!r}, the number counts workers, but looks like a port. Give ports in ~/.ssh/config, "
            f"and so many workers as slots={slots} in a host file."
        )
    return (match["user"] or "") + (match["v6"] or match["name"]), slots


def _count(word: str, value: str) -> int:
    if not value.isdecimal():
        raise ValueError(f"{word!r} needs a whole number, as in slots=8")
    return int(value)
