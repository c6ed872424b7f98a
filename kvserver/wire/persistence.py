"""The control messages by which a persistent store writes to its data directory.

The writer is a client in a process of its own. It has one request open for changes, and one for saves.

writer                    coordinator
OpenDirectory       ->    DirectoryTask
DirectoryReady      ->    Done
AwaitChange         ->    PublishDue or DeleteDue, before that change takes effect
ChangeWritten       ->    Done if it has taken effect, and otherwise Refused
AwaitSave           ->    SaveDue
CheckSave           ->    Done or Refused: once the keys are frozen, and again before the save is committed
SaveWritten         ->    Done

worker
StepHeld            <-    HoldStep, before a save during a synchronous job
"""

from typing import NamedTuple

from kvserver.wire.keys import Layout, Name, Scope, Version


class OpenDirectory(NamedTuple):
    id: int


class DirectoryTask(NamedTuple):
    id: int
    loads: bool
    """The store is empty, and is to be loaded from the directory."""
    rewrites: bool
    """The store has outlived its last coordinator, so the directory may be out of date."""


class DeletedModel(NamedTuple):
    scope: Scope
    name: Name
    version: int
    """Its last. A model of the same name goes on counting from there."""


class DirectoryReady(NamedTuple):
    id: int
    snapshot_age_s: float
    deleted: tuple[DeletedModel, ...]


class AwaitChange(NamedTuple):
    id: int


class PublishDue(NamedTuple):
    id: int
    scope: Scope
    layout: Layout
    version: Version
    is_patch: bool


class DeleteDue(NamedTuple):
    id: int
    scope: Scope
    keys: tuple[Name, ...]
    models: tuple[DeletedModel, ...]


class ChangeWritten(NamedTuple):
    id: int
    problem: str
    """Empty if the change is on the disk."""


class AwaitSave(NamedTuple):
    id: int


class SaveDue(NamedTuple):
    id: int
    is_whole: bool
    """If not, the directory lacks only what the running job, or the one that has just ended, has changed."""
    is_last: bool


class CheckSave(NamedTuple):
    id: int


class SaveWritten(NamedTuple):
    id: int
    problem: str
    may_retry: bool
    """It was not written, but another attempt may succeed at once."""


class HoldStep(NamedTuple):
    """Hold back the pushes of the next step. A serial of 0 releases them."""

    serial: int


class PushCount(NamedTuple):
    ranks: tuple[int, ...]
    """Those of the keys' scope. Empty for the whole job."""
    pushes: int


class StepHeld(NamedTuple):
    """A worker sends one whenever this changes, until it is released."""

    serial: int
    is_held: bool
    has_closed: bool
    """It is held, and the rounds of all its earlier steps have closed."""
    pushes: tuple[PushCount, ...]
    """What it has pushed in this job, without what it holds back."""


WriterRequest = (
    OpenDirectory | DirectoryReady | AwaitChange | ChangeWritten | AwaitSave | CheckSave | SaveWritten
)
WriterTask = DirectoryTask | PublishDue | DeleteDue | SaveDue
PersistenceMessage = WriterRequest | WriterTask | HoldStep | StepHeld
