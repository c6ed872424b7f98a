"""A process's resident memory, shared pages included."""

from pathlib import Path
from typing import NamedTuple


class Memory(NamedTuple):
    now_bytes: int
    peak_bytes: int


def read_memory(pid: int) -> Memory:
    """Zeros for a process that has ended and is not yet reaped."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    kib = {line.split()[0]: int(line.split()[1]) for line in lines if line.startswith(("VmRSS", "VmHWM"))}
    return Memory(1024 * kib.get("VmRSS:", 0), 1024 * kib.get("VmHWM:", 0))
