"""The errors that no server knows of: those of checkpoints, which leave the store usable."""

from kvserver.errors import KVStoreError


class CheckpointError(KVStoreError):
    """A checkpoint cannot be written, or is damaged, or comes from a newer version."""


class CheckpointNotFound(CheckpointError, FileNotFoundError):
    """There is no checkpoint at the path."""
