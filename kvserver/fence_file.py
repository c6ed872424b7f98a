"""Stores the `Fence` of a coordinator with replicas on its disk, for the next one at its address."""

import contextlib
import hashlib
import logging
import os
import socket
from pathlib import Path

from kvserver.environment import private_folder, setting
from kvserver.errors import KVStoreError, ProtocolError
from kvserver.transport.address import Address
from kvserver.wire.records import Fence, pack_record, unpack_record

logger = logging.getLogger("kvserver")

# Unlike /tmp, it outlives a reboot.
_DEFAULT_FOLDER = "/var/tmp"


class FenceFile:
    """A fence that is missing only makes the next coordinator more careful. One that is stale misleads it."""

    def __init__(self, address: Address, public_key: bytes) -> None:
        """Create it once the address is bound, which is the file's lock."""
        self.fence: Fence | None = None
        self._path: Path | None = None
        name = hashlib.sha256(f"{socket.gethostname()} {address} ".encode() + public_key).hexdigest()[:32]
        try:
            self._path = private_folder(setting("KV_STATE_DIR") or _DEFAULT_FOLDER) / f"coordinator-{name}"
        except (OSError, KVStoreError) as error:
            _warn(error)
            return
        with contextlib.suppress(OSError, ValueError, ProtocolError):
            record = unpack_record(self._path.read_bytes())
            self.fence = record if isinstance(record, Fence) else None

    def write(self, fence: Fence | None) -> None:
        """Call it before sending anything that the core has decided since the last call."""
        if fence is None or fence == self.fence or (path := self._path) is None:
            return
        self.fence = fence
        try:
            with (draft := path.with_suffix(".new")).open("wb") as file:
                file.write(pack_record(fence))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
            _sync(path.parent)
        except OSError as error:
            _warn(error)
            self._remove(path)

    def _remove(self, path: Path) -> None:
        try:
            if path.exists():
                path.unlink()
                _sync(path.parent)
        except OSError as error:
            raise KVStoreError(
                f"cannot update or remove {path}: {error.strerror}. Start server 0 again, with KV_STATE_DIR "
                "set to a directory that it can write."
            ) from None


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _warn(error: Exception) -> None:
    logger.warning(
        "cannot note the job's servers on this machine's disk (%s), so a job on two hosts will not outlive "
        "this one. Set KV_STATE_DIR to a directory that this server can write.",
        error,
    )
