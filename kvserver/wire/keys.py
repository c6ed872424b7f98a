"""Keys and published models, and the control messages about them. A refusal is a `control.Refused`.

peer                      coordinator
Declare             ->    Placed
Reserve             ->    Done
Release             ->    Free to the servers, once every worker has sent it
Delete              ->    Done, and Free to the servers
Inventory           ->    Listed
ListMore            ->    Listed, for as long as that says that there is more
Draft, Commit       ->    Model, before and after a version's bytes go to the servers
Borrow, Renew       ->    Model, which the servers keep until GiveBack
                    <-    Discard, to those that have published or fetched a model that is now deleted
"""

from enum import IntEnum
from typing import NamedTuple

Name = int | str
Scope = tuple[str, ...]

ANY_ROWS = -1
"""The first length in the shape of a hashed table, which takes any id."""


class Intent(IntEnum):
    LOOK_UP = 0
    """`push` and `pull`: the key must exist."""
    INIT = 1
    """Rank 0 creates the key and must send its first value. Other ranks wait for rank 0."""
    INTRODUCE = 2
    """`pushpull` and `broadcast`: whoever comes first creates the key."""


class Spec(NamedTuple):
    name: Name
    dtype: str
    """Empty if the caller has no tensor to go by."""
    shape: tuple[int, ...]
    sparse: bool = False

    @property
    def hashed(self) -> bool:
        return self.sparse and self.shape[:1] == (ANY_ROWS,)

    @property
    def shown_shape(self) -> tuple[int | None, ...]:
        return (None, *self.shape[1:]) if self.hashed else self.shape


class Declare(NamedTuple):
    id: int
    scope: Scope
    intent: Intent
    specs: tuple[Spec, ...]
    scratch: bool = False
    whole: bool = False
    """Each is a hashed table with so few rows that one shard is to hold it."""


class Piece(NamedTuple):
    """One part of a key: its values from `offset` on are at `lo:hi` of a segment, a flat array on a shard."""

    server: int
    segment: int
    segment_size: int
    lo: int
    hi: int
    offset: int


class Layout(NamedTuple):
    spec: Spec
    initialised: bool
    """Whether the key came from `init`, and so has a round 0."""
    pieces: tuple[Piece, ...]
    scratch: bool = False
    """It is in no checkpoint or snapshot, and ends with its job."""
    inherited: bool = False
    """It has its value from an earlier job or a snapshot, so `init` sends none."""


class Placed(NamedTuple):
    id: int
    layouts: tuple[Layout, ...]


class MemoryNeeds(NamedTuple):
    """What a server must store beside each value, for a scope's optimizer and compression."""

    optimized: bool = False
    slots: int = 0
    """The number of arrays in the optimizer's state."""
    compressed: bool = False
    row_slots: int = 0
    """The number of arrays in that state which have one value for each row, and are not among `slots`."""

    def with_those_of(self, other: "MemoryNeeds") -> "MemoryNeeds":
        return MemoryNeeds(
            self.optimized or other.optimized,
            max(self.slots, other.slots),
            self.compressed or other.compressed,
            max(self.row_slots, other.row_slots),
        )


class Reserve(NamedTuple):
    id: int
    scope: Scope
    needs: MemoryNeeds


class Done(NamedTuple):
    id: int


class Release(NamedTuple):
    """The worker will never again use this scope or those nested in it."""

    scope: Scope


class Free(NamedTuple):
    segments: tuple[int, ...]
    pieces: tuple[Piece, ...] = ()
    """Those of deleted small keys, in segments that other keys still use."""


class Inventory(NamedTuple):
    """Asks for the keys and published models of a scope: those with these `names`, or all."""

    id: int
    scope: Scope = ()
    names: tuple[Name, ...] = ()
    nested: bool = False
    with_scratch: bool = True
    changed: bool = False
    """Only the keys that the running job uses, or that the last one has changed."""


class Listing(NamedTuple):
    scope: Scope
    spec: Spec


class ModelListing(NamedTuple):
    scope: Scope
    name: Name
    version: int
    size_bytes: int


class Listed(NamedTuple):
    id: int
    keys: tuple[Listing, ...]
    models: tuple[ModelListing, ...]
    has_more: bool = False
    """A client gets a long list in parts. It can have only one such list open."""


class ListMore(NamedTuple):
    id: int


class Discard(NamedTuple):
    scope: Scope
    name: Name


class Delete(NamedTuple):
    id: int
    scope: Scope
    names: tuple[Name, ...]


class Version(NamedTuple):
    serial: int
    """Unique among all models and drafts, unlike the `number` that users see."""
    number: int
    patch_bytes: int


class Model(NamedTuple):
    id: int
    layout: Layout
    versions: tuple[Version, ...]
    """Oldest first. The servers have a patch for each but the first. A draft is the last."""


class Draft(NamedTuple):
    """Begins a version. It is a patch if `parent` is the newest version's serial, and otherwise whole."""

    id: int
    scope: Scope
    name: Name
    size_bytes: int
    parent: int


class Commit(NamedTuple):
    id: int
    draft: int
    """The id of the `Draft`."""
    patch_bytes: int
    number: int = 0
    """Only from a snapshot. Otherwise it is the next one."""
    serial: int = 0
    """The draft's. By it a new coordinator knows a version that the last one has stored."""


class Borrow(NamedTuple):
    id: int
    scope: Scope
    name: Name
    newer_than: int | None
    held: int
    """The serial of the version that the peer has."""


class Renew(NamedTuple):
    """Asks for the versions that have been added to a borrowed model."""

    id: int
    loan: int


class GiveBack(NamedTuple):
    """Ends the `Borrow` or the `Draft` with this id, even if it has not been answered."""

    loan: int


KeyRequest = Declare | Reserve | Delete | Inventory | ListMore | Draft | Commit | Borrow | Renew
KeyMessage = KeyRequest | Placed | Done | Release | Free | Listed | Model | GiveBack | Discard
