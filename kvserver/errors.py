"""The errors that users catch. `wire.control.Fail` carries one to another process."""


class KVStoreError(Exception):
    """The base of every error that a store or a server raises."""


class UnknownKey(KVStoreError, KeyError):
    """A key was used before it had a value."""

    # KeyError would print the message in quotes.
    __str__ = Exception.__str__


class Mismatch(KVStoreError, ValueError):
    """An argument does not fit the key, the call, or what the other workers passed."""


class WorkerLost(KVStoreError):
    """A worker died, froze, failed, or left while it was still needed."""


class ServerLost(KVStoreError):
    """A server died, froze, failed, or cannot be reached."""


class Timeout(KVStoreError, TimeoutError):
    """A wait lasted longer than the store's `timeout`."""


class Deadlock(KVStoreError):
    """Every worker is waiting, and nothing in progress could unblock any of them."""


class JobEnded(KVStoreError):
    """The job finished: before this worker could enter it, or while this client was connected."""


class AuthError(KVStoreError):
    """The token is missing, unreadable, not the job's, or only good for reading."""


class ProtocolError(KVStoreError):
    """A peer sent something that no correct peer sends."""


class CheckpointError(KVStoreError):
    """A checkpoint cannot be written, or is damaged, or comes from a newer version."""


class CheckpointNotFound(CheckpointError, FileNotFoundError):
    """There is no checkpoint at the path."""
