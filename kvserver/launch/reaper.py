"""Ends a launcher's children when the launcher itself is killed. It runs as a bare script.

It reads lines from standard input: `+PID` adds a process group to kill, and `-PID` removes one. Standard
input closes when the launcher dies, whatever the cause, and the remaining groups are then killed.
"""

import contextlib
import os
import signal
import sys


def main() -> None:
    # Slurm signals every process of a step.
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    groups: set[int] = set()
    for line in sys.stdin:
        (groups.add if line.startswith("+") else groups.discard)(int(line[1:]))
    for group in groups:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)


if __name__ == "__main__":
    main()
