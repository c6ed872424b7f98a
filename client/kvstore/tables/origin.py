"""Keeps an unnamed table of a persistent store from passing to an unrelated script.

Every script's first unnamed table is "table#1". So the store notes which code has made it, as a published
model, because those last as long as the table does and are in no job's checkpoints.
"""

import sys
from pathlib import Path

from kvserver.errors import Mismatch
from kvstore.store import KVStore, lowlevel
from kvstore.torch_internals import callers

_ORIGIN = "made by"


def claim(store: KVStore, key: str, name: str) -> None:
    """Raise if the table in this scope exists, and other code has made it. All workers call it."""
    if not (job := lowlevel.job(store)).is_persistent or job.is_solo:
        return
    own, other = _calling_code(), None
    if store.rank == 0:
        noted = store.fetch(_ORIGIN)[1]["code"] if _ORIGIN in store else None
        if noted not in (None, own) and key in store:
            other = noted
        elif noted != own:
            store.publish(_ORIGIN, {"code": own})
    if other := store.broadcast_object(other):
        raise Mismatch(
            f"the store has a table {name!r} from an earlier job, where {other} made it without a name. "
            f'Give the table of {own} a name= of its own or, to go on with that one, name="table".'
        )


def _calling_code() -> str:
    """Without line numbers or most of the path, so that the script may be edited and its project moved."""
    frames = callers(sys._getframe())
    frame = next(one for one in frames if one.f_globals.get("__name__", "").partition(".")[0] != "kvstore")
    owner = f"{type(frame.f_locals['self']).__name__}." if "self" in frame.f_locals else ""
    file = "/".join(Path(frame.f_code.co_filename).absolute().parts[-2:])
    return f"{owner}{frame.f_code.co_name} in {file!a}"
