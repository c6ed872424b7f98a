"""The errors of checkpoints. Every worker raises them, and the store stays usable."""

from kvserver.errors import KVStoreError


class CheckpointError(KVStoreError):
    """A checkpoint cannot be written, or is damaged, or comes from a newer version."""


class CheckpointNotFound(CheckpointError, FileNotFoundError):
    """There is no checkpoint at the path."""
