"""Adds advice to an error from the store, which does not know what the script was doing."""

import contextlib
from collections.abc import Iterator

from kvserver.errors import Deadlock, KVStoreError


@contextlib.contextmanager
def advising(advice: str, kind: type[KVStoreError] = Deadlock) -> Iterator[None]:
    try:
        yield
    except kind as error:
        error.args = (f"{error} {advice}",)
        raise
