"""The versions of published models: which is the newest, and what the servers must still store for whom.

A version is a whole copy, or a patch to the one before. It becomes visible by one step here, once its
publisher has delivered all of it. A publisher or reader borrows a model for as long as it transfers bytes,
and the servers free nothing that such a loan still needs.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from kvserver.core.control.log import RecordLog
from kvserver.core.control.members import Peer
from kvserver.core.control.store.catalog import Catalog
from kvserver.core.names import in_scope, is_model_scope, key_text, model_scope
from kvserver.errors import KVStoreError, Mismatch, Timeout, UnknownKey
from kvserver.limits import FIRST_CLIENT
from kvserver.wire.control import Control, Fail, Refused
from kvserver.wire.keys import (
    Borrow,
    Commit,
    Declare,
    Discard,
    Draft,
    Intent,
    Inventory,
    Layout,
    Model,
    ModelListing,
    Name,
    Renew,
    Scope,
    Spec,
    Version,
)
from kvserver.wire.persistence import DeletedModel, PublishDue
from kvserver.wire.records import ModelRecord

# A model has up to this many patches, if they are at most this share of its size. More for a fetch under way.
_PATCHES_MAX, _PATCHES_SHARE_MAX = 64, 0.5
_BORROWED_PATCHES_MAX, _BORROWED_PATCHES_SHARE_MAX = 1024, 2.0
# The copies of one model that a newer one has replaced, and that fetches are still reading.
_REPLACED_MAX = 8
_LOANS_OF_A_PEER_MAX = 1024

Place = tuple[Scope, Name]


@dataclass(eq=False)
class _StoredModel:
    """A model's bytes on the servers, and the versions that its patches lead to."""

    place: Place
    serial: int
    layout: Layout
    versions: tuple[Version, ...] = ()


class _Loan(NamedTuple):
    copy: _StoredModel
    since: int
    """The serial from which on the patches are needed. For a draft, its parent's."""
    draft: int = 0


class PublishedModels:
    def __init__(
        self, catalog: Catalog, log: RecordLog, send: Callable[[Peer, Control], None], persistent: bool
    ) -> None:
        self._catalog = catalog
        self._log = log
        self._send = send
        self._newest: dict[Place, _StoredModel] = {}
        self._copies: dict[int, _StoredModel] = {}
        """By serial."""
        self._loans: dict[tuple[Peer, int], _Loan] = {}
        self._waiting: dict[tuple[Peer, int], Borrow] = {}
        self._cached = defaultdict[Peer, set[Place]](set)
        """The models that each peer has published or fetched, and so has a copy of."""
        self._persistent = persistent
        self._last_versions: dict[Place, int] = {}
        """Of deleted models. A persistent store never gives a name's version numbers out twice."""
        log.on(DeletedModel, self._apply_deleted, self._apply_removal_of_deleted)
        log.on(ModelRecord, self._apply, self._apply_removal)

    def drop_drafts(self) -> None:
        """Free the bytes that only the drafts and loans of an earlier coordinator needed."""
        needed = set(map(model_scope, self._copies))
        for scope in [one for one in self._catalog.records if is_model_scope(one) and one not in needed]:
            self._catalog.remove(scope)

    def restore_deleted(self, models: Iterable[DeletedModel]) -> None:
        for model in models:
            self._log.append(model)

    def clear(self) -> None:
        self._loans.clear()
        for place in list(self._newest):
            self.delete(place)
        for copy in list(self._copies.values()):
            self._drop(copy)
        for place, version in list(self._last_versions.items()):
            self._log.remove(DeletedModel(*place, version))

    def newest_version(self, place: Place) -> int:
        return (
            self._newest[place].versions[-1].number
            if place in self._newest
            else self._last_versions.get(place, 0)
        )

    def listing(self, request: Inventory) -> tuple[ModelListing, ...]:
        named = [(request.scope, name) for name in request.names]
        return tuple(
            ModelListing(scope, name, copy.versions[-1].number, copy.layout.spec.shape[0])
            for scope, name in named or self._newest
            if (copy := self._newest.get((scope, name)))
            and (scope[: len(request.scope)] if request.nested else scope) == request.scope
        )

    def draft(self, peer: Peer, request: Draft) -> None:
        place, serial = (request.scope, request.name), self._log.next_number("versions")
        self._check(place)
        self._check_room(peer)
        copy = self._newest.get(place)
        if copy is None or copy.versions[-1].serial != request.parent:
            spec = Spec(request.name, "uint8", (request.size_bytes,))
            declaration = Declare(0, model_scope(serial), Intent.INTRODUCE, (spec,), scratch=True)
            (layout,) = self._catalog.declare(FIRST_CLIENT, declaration) or ()
            copy = self._copies[serial] = _StoredModel(place, serial, layout)
        self._loans[peer, request.id] = _Loan(copy, request.parent, serial)
        self._cached[peer].add(place)
        self._send(peer, Model(request.id, copy.layout, (*copy.versions, Version(serial, 0, 0))))

    def check_commit(self, peer: Peer, request: Commit) -> PublishDue | None:
        """What it would store, or None if the peer has no such draft. It changes nothing."""
        if (loan := self._loans.get((peer, request.draft))) is None or not loan.draft:
            return None
        copy = loan.copy
        self._check(copy.place)
        if copy.versions and (
            copy is not self._newest.get(copy.place) or copy.versions[-1].serial != loan.since
        ):
            raise UnknownKey("another version was published meanwhile")
        version = Version(
            loan.draft, request.number or self.newest_version(copy.place) + 1, request.patch_bytes
        )
        return PublishDue(0, copy.place[0], copy.layout, version, is_patch=bool(copy.versions))

    def commit(self, peer: Peer, request: Commit) -> None:
        if (change := self.check_commit(peer, request)) is None:
            self._commit_again(peer, request)
            return
        copy = self._loans[peer, request.draft].copy
        if (old := self._newest.get(copy.place)) is None and copy.place in self._last_versions:
            self._log.remove(DeletedModel(*copy.place, 0))
        versions = self._trimmed(copy, [*copy.versions, change.version])
        self._log.append(ModelRecord(copy.place[0], copy.layout, copy.serial, versions))
        del self._loans[peer, request.draft]
        self._send(peer, Model(request.id, copy.layout, versions[-1:]))
        if old is not None and old is not copy:
            self._retire(old)
        for (waiter, id), borrow in list(self._waiting.items()):
            if (borrow.scope, borrow.name) == copy.place:
                self._lend(waiter, self._waiting.pop((waiter, id)))

    def borrow(self, peer: Peer, request: Borrow) -> None:
        self._check(place := (request.scope, request.name))
        self._check_room(peer)
        if request.newer_than is None and place not in self._newest:
            raise UnknownKey(
                f"nothing has been published as {request.name!r}{in_scope(request.scope)}. To wait for the "
                "first version, pass newer_than=0."
            )
        self._lend(peer, request)

    def renew(self, peer: Peer, request: Renew) -> None:
        loan = self._loans.get((peer, request.loan))
        if loan is None or loan.copy.serial not in self._copies:
            raise UnknownKey("that version is no longer stored")
        self._send(peer, Model(request.id, loan.copy.layout, loan.copy.versions))

    def give_back(self, peer: Peer, id: int) -> None:
        if self._waiting.pop((peer, id), None):
            self._send(peer, Refused(id, *Fail.of(Timeout("no newer version came"))))
        elif loan := self._loans.pop((peer, id), None):
            self._free_if_unused(loan.copy)

    def forget(self, peer: Peer) -> None:
        self._cached.pop(peer, None)
        self._waiting = {place: request for place, request in self._waiting.items() if place[0] != peer}
        for place in [place for place in self._loans if place[0] == peer]:
            self.give_back(*place)

    def delete(self, place: Place) -> None:
        copy = self._newest[place]
        self._log.remove(ModelRecord(place[0], copy.layout, copy.serial, copy.versions))
        if self._persistent:
            self._log.append(DeletedModel(*place, copy.versions[-1].number))
        self._retire(copy)

    def _apply_deleted(self, record: DeletedModel) -> None:
        self._last_versions[record.scope, record.name] = record.version

    def _apply_removal_of_deleted(self, record: DeletedModel) -> None:
        del self._last_versions[record.scope, record.name]

    def _apply(self, record: ModelRecord) -> None:
        place = record.scope, record.layout.spec.name
        copy = self._copies.setdefault(record.serial, _StoredModel(place, record.serial, record.layout))
        copy.versions, self._newest[place] = record.versions, copy
        self._catalog.models.add(place)

    def _apply_removal(self, record: ModelRecord) -> None:
        del self._newest[place := (record.scope, record.layout.spec.name)]
        self._catalog.models.remove(place)
        for peer, places in self._cached.items():
            if place in places:
                places.remove(place)
                self._send(peer, Discard(*place))

    def _commit_again(self, peer: Peer, request: Commit) -> None:
        for copy in self._newest.values():
            if stored := tuple(version for version in copy.versions if version.serial == request.serial):
                self._send(peer, Model(request.id, copy.layout, stored))
                return
        raise UnknownKey("there is no such draft")

    def _check(self, place: Place) -> None:
        if self._catalog.has(*place):
            raise Mismatch(f"{key_text(*place)} is a tensor, so a published model cannot have that name")

    def _check_room(self, peer: Peer) -> None:
        if sum(owner == peer for owner, _ in (*self._loans, *self._waiting)) >= _LOANS_OF_A_PEER_MAX:
            raise KVStoreError(
                f"this process has {_LOANS_OF_A_PEER_MAX:,} calls of publish and fetch under way"
            )

    def _lend(self, peer: Peer, request: Borrow) -> None:
        copy = self._newest.get((request.scope, request.name))
        if copy is None or copy.versions[-1].number <= (request.newer_than or 0):
            self._waiting[peer, request.id] = request
            return
        # The servers' bytes may still be those of the version before the newest.
        serials = [version.serial for version in copy.versions]
        since = min(serials[-2:][0], request.held if request.held in serials else serials[-1])
        self._loans[peer, request.id] = _Loan(copy, since)
        self._cached[peer].add(copy.place)
        self._send(peer, Model(request.id, copy.layout, copy.versions[serials.index(since) :]))

    def _trimmed(self, copy: _StoredModel, versions: list[Version]) -> tuple[Version, ...]:
        size_bytes = copy.layout.spec.shape[0]
        borrowed = {loan.since for loan in self._loans.values() if loan.copy is copy and not loan.draft}
        while len(versions) > 2:
            count, share = _PATCHES_MAX, _PATCHES_SHARE_MAX
            if versions[0].serial in borrowed:
                count, share = _BORROWED_PATCHES_MAX, _BORROWED_PATCHES_SHARE_MAX
            if (
                len(versions) <= count + 1
                and sum(one.patch_bytes for one in versions[1:]) <= share * size_bytes
            ):
                break
            del versions[0]
        return tuple(versions)

    def _retire(self, copy: _StoredModel) -> None:
        self._free_if_unused(copy)
        replaced = [
            one
            for one in self._copies.values()
            if one.place == copy.place and one.versions and one is not self._newest.get(copy.place)
        ]
        for oldest in replaced[:-_REPLACED_MAX]:
            self._drop(oldest)

    def _free_if_unused(self, copy: _StoredModel) -> None:
        used = copy is self._newest.get(copy.place) or any(loan.copy is copy for loan in self._loans.values())
        if copy.serial in self._copies and not used:
            self._drop(copy)

    def _drop(self, copy: _StoredModel) -> None:
        del self._copies[copy.serial]
        self._catalog.delete(model_scope(copy.serial), [copy.place[1]])
