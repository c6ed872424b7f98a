"""The phases of a store and of its job, and the legal moves between them. Users see them in the status."""

from enum import Enum
from typing import TypeVar


class StorePhase(Enum):
    FORMING = "forming"
    """The first servers are joining. An ordinary store also waits for the workers of its job."""
    RECOVERING = "recovering"
    """The members of a store that has lost its coordinator are connecting to this one."""
    LOADING = "loading"
    """The data directory is being loaded: at the start, or after a server has been lost with its values."""
    SERVING = "serving"
    CLOSING = "closing"
    """Nobody may join. The store waits for its job to end, and for its last snapshot."""
    STOPPING = "stopping"
    """The servers have been told to exit."""
    OVER = "over"


class JobPhase(Enum):
    FORMING = "forming"
    RUNNING = "running"
    ENDING = "ending"
    """The workers have been told of a failure. The servers stay until they are gone, so that no worker
    mistakes a closing server for the cause."""
    CLEANING_UP = "cleaning up"
    """The servers of a persistent store are undoing the rounds that have closed only in part."""
    OVER = "over"


_MOVES: dict[Enum, tuple[Enum, ...]] = {
    StorePhase.FORMING: (StorePhase.RECOVERING, StorePhase.LOADING, StorePhase.CLOSING),
    StorePhase.RECOVERING: (StorePhase.FORMING, StorePhase.SERVING, StorePhase.CLOSING),
    StorePhase.LOADING: (StorePhase.SERVING, StorePhase.CLOSING),
    # With replicas, a coordinator can exit and leave the store to the next one.
    StorePhase.SERVING: (StorePhase.LOADING, StorePhase.CLOSING, StorePhase.OVER),
    StorePhase.CLOSING: (StorePhase.STOPPING,),
    StorePhase.STOPPING: (StorePhase.OVER,),
    StorePhase.OVER: (),
    JobPhase.FORMING: (JobPhase.RUNNING, JobPhase.ENDING),
    JobPhase.RUNNING: (JobPhase.ENDING, JobPhase.CLEANING_UP),
    JobPhase.ENDING: (JobPhase.CLEANING_UP,),
    JobPhase.CLEANING_UP: (JobPhase.OVER,),
    JobPhase.OVER: (),
}

Phase = TypeVar("Phase", StorePhase, JobPhase)


def can_move(old: Phase, new: Phase) -> bool:
    return new in _MOVES[old]


def move(old: Phase, new: Phase) -> Phase:
    assert can_move(old, new), f"{old} cannot be followed by {new}"
    return new
