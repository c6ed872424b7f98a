"""Access to environment variables, the user's private temporary folder, and the limit on open files."""

import contextlib
import os
import resource
import stat
import tempfile
from pathlib import Path

from kvserver.errors import KVStoreError, Mismatch

_SWITCHES = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)
# macOS has no hard limit, but refuses a soft one above this.
_FILES_MAX = 10_240


def variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def setting(name: str) -> str:
    """Read a KV_ variable, without the quotes that Docker's `--env-file` leaves around a value."""
    return variable(name).strip("\"'")


def number(name: str) -> int | None:
    text = setting(name)
    if text and not text.isdecimal():
        raise Mismatch(f"{name} must be a whole number, not {text!r}")
    return int(text) if text else None


def switch(name: str) -> bool | None:
    """Read an on/off variable. None if it is not set."""
    text = setting(name)
    if text and text.lower() not in _SWITCHES:
        raise Mismatch(f"{name} must be 1 or 0, not {text!r}")
    return _SWITCHES.get(text.lower())


def private_folder(parent: str = "") -> Path:
    """A folder, by default a temporary one, that only this user can access. It may raise `OSError`."""
    folder = Path(os.path.expanduser(parent) or tempfile.gettempdir(), f"kvstore-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        cure = "Remove it" if parent else "Remove it, or set TMPDIR"
        raise KVStoreError(f"{folder} must be a directory that only you can use. {cure}.")
    return folder


def allow_open_files(needed: int, purpose: str) -> None:
    """Raise this process's limit on open files as far as allowed, and fail if that is below `needed`."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        wanted = max(soft, needed, _FILES_MAX) if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        soft = wanted
    if 0 <= soft < needed:
        raise KVStoreError(
            f"{purpose} takes about {needed:,} open files, and this process may have {soft:,}. Raise the "
            "limit with `ulimit -n`, Docker's --ulimit nofile=, or systemd's LimitNOFILE=."
        )
