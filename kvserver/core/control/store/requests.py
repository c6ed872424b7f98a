"""Answers the requests about keys and published models that a worker or a client can make by itself."""

from collections.abc import Callable

from kvserver.core.control.log import RecordLog
from kvserver.core.control.members import Peer
from kvserver.core.control.store.catalog import Catalog
from kvserver.core.control.store.published_models import PublishedModels
from kvserver.core.names import absent_text, key_text
from kvserver.errors import AuthError, KVStoreError, ProtocolError, UnknownKey
from kvserver.wire.control import Control, Fail, Refused, Role
from kvserver.wire.keys import (
    Borrow,
    Commit,
    Declare,
    Delete,
    Done,
    Draft,
    GiveBack,
    Intent,
    Inventory,
    KeyRequest,
    Listed,
    Name,
    Placed,
    Renew,
    Reserve,
)
from kvserver.wire.persistence import DeletedModel, DeleteDue, PublishDue


class StoreRequests:
    def __init__(
        self, catalog: Catalog, log: RecordLog, send: Callable[[Peer, Control], None], persistent: bool
    ) -> None:
        self.catalog = catalog
        self.models = PublishedModels(catalog, log, send, persistent)
        self._send = send

    def serve(self, peer: Peer, number: int, role: Role, request: KeyRequest | GiveBack) -> None:
        """An error is sent as the reply, and changes nothing."""
        if isinstance(request, GiveBack):
            self.models.give_back(peer, request.loan)
            return
        try:
            self._serve(peer, number, role, request)
        except KVStoreError as error:
            self._send(peer, Refused(request.id, *Fail.of(error)))

    def change_for(self, peer: Peer, role: Role, request: Commit | Delete) -> PublishDue | DeleteDue | None:
        """What a data directory must record first. None if the request changes nothing that lasts."""
        try:
            if role is Role.READER or isinstance(request, Commit):
                return None if isinstance(request, Delete) else self.models.check_commit(peer, request)
            keys, models = self._check_delete(role, request)
        except KVStoreError:
            return None
        scope = request.scope
        lasting = tuple(name for name in keys if not self.catalog.records[scope][name].layout.scratch)
        deleted = tuple(
            DeletedModel(scope, name, self.models.newest_version((scope, name))) for name in models
        )
        return DeleteDue(0, scope, lasting, deleted) if lasting or deleted else None

    def without_deleted(self, request: Delete) -> Delete:
        """For a request that an earlier coordinator may have carried out."""
        scope, catalog = request.scope, self.catalog
        names = (
            name for name in request.names if catalog.has(scope, name) or (scope, name) in catalog.models
        )
        return request._replace(names=tuple(names))

    def _serve(self, peer: Peer, number: int, role: Role, request: KeyRequest) -> None:
        match request:
            case Inventory():
                self._send(
                    peer, Listed(request.id, self.catalog.listing(request), self.models.listing(request))
                )
            case Borrow():
                self.models.borrow(peer, request)
            case Renew():
                self.models.renew(peer, request)
            case Declare() if request.intent is Intent.LOOK_UP or role is Role.SNAPSHOTS:
                self._send(peer, Placed(request.id, self.catalog.declare(number, request, number) or ()))
            case _ if role is Role.READER:
                raise AuthError("this client has the read-only token, so it can neither publish nor delete")
            case Draft():
                self.models.draft(peer, request)
            case Commit():
                self.models.commit(peer, request)
            case Delete():
                keys, models = self._check_delete(role, request)
                for name in models:
                    self.models.delete((request.scope, name))
                self.catalog.delete(request.scope, keys)
                self._send(peer, Done(request.id))
            case Reserve() if role is not Role.CLIENT:
                self.catalog.reserve(request.scope, request.needs)
                self._send(peer, Done(request.id))
            case _:
                raise ProtocolError(f"a client may not send this {type(request).__name__}")

    def _check_delete(self, role: Role, request: Delete) -> tuple[list[Name], list[Name]]:
        """Return the keys and the published models that it names."""
        scope, catalog, names = request.scope, self.catalog, dict.fromkeys(request.names)
        for name in request.names:
            if not (catalog.has(scope, name) or (scope, name) in catalog.models):
                raise UnknownKey(f"{absent_text(scope, name)}. Nothing was deleted.")
            if role is not Role.WORKER and catalog.is_in_use(scope, name):
                raise KVStoreError(
                    f"{key_text(scope, name)} is in use by the running job, so only its workers can delete it"
                )
        keys = [name for name in names if catalog.has(scope, name)]
        return keys, [name for name in names if (scope, name) in catalog.models]
