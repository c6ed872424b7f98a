"""The errors that users catch. They cross the wire as a class name and a text."""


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
    """Every worker waits, and nothing that could wake one is under way."""


class JobEnded(KVStoreError):
    """An elastic job finished before this worker could enter it."""


class AuthError(KVStoreError):
    """The token is missing, unreadable, or not the job's."""


class ProtocolError(KVStoreError):
    """A peer sent something that no correct peer sends."""


def rebuild(name: str, text: str) -> KVStoreError:
    """Return a new error of the class called `name`, or of the base class if there is none."""
    kinds = {kind.__name__: kind for kind in KVStoreError.__subclasses__()}
    return kinds.get(name, KVStoreError)(text)
