"""Serves the clients' requests that name many keys, in small parts, so that no worker waits behind one.

While a job runs, all clients together get a fixed number of keys in each tick. That leaves nearly all of the
coordinator's time to the job, however many clients and threads there are.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator

from kvserver.core.control.members import Peer, WorkerMember
from kvserver.core.control.store.requests import StoreRequests
from kvserver.errors import KVStoreError
from kvserver.limits import CLIENT_REQUEST_KEYS
from kvserver.wire.control import Control, Fail, Refused, Role
from kvserver.wire.keys import Declare, Inventory, Listed, Listing, ListMore, ModelListing, Name, Scope

_KEYS_OF_A_TICK = 10_000
# A request for fewer keys is answered at once.
_KEYS_MIN = 32
_WAITING_MAX = 16_384
# Beginning a list copies the names. That takes about as long for this many as it takes to list one key.
_NAMES_FOR_A_KEY = 10


class BulkReads:
    def __init__(self, requests: StoreRequests, send: Callable[[Peer, Control], None]) -> None:
        self._requests = requests
        self._catalog = requests.catalog
        self._send = send
        self._budget_keys = _KEYS_OF_A_TICK
        self._new: deque[tuple[WorkerMember, Declare | Inventory]] = deque()
        self._continued: dict[Peer, ListMore] = {}
        """These go first, so that few lists are open at a time."""
        self._lists: dict[Peer, Iterator[Listing | ModelListing]] = {}

    def takes(self, client: WorkerMember, request: Control) -> bool:
        """Queue a request, if it is for many keys."""
        if isinstance(request, ListMore) and client.peer in self._lists:
            self._continued[client.peer] = request
        elif (
            not isinstance(request, Declare | Inventory)
            or client.hello.role is Role.SNAPSHOTS
            or self._size(request) < _KEYS_MIN
        ):
            return False
        elif len(self._new) < _WAITING_MAX:
            self._new.append((client, request))
        else:
            error = KVStoreError(f"{_WAITING_MAX:,} requests of clients are already waiting")
            self._send(client.peer, Refused(request.id, *Fail.of(error)))
        return True

    def forget(self, peer: Peer) -> None:
        self._lists.pop(peer, None)
        self._continued.pop(peer, None)

    def tick(self) -> None:
        self._budget_keys = min(self._budget_keys + _KEYS_OF_A_TICK, _KEYS_OF_A_TICK)

    def advance(self, *, has_job: bool) -> None:
        while (self._continued or self._new) and (self._budget_keys > 0 or not has_job):
            if self._continued:
                peer = next(iter(self._continued))
                cost_keys = self._send_part(peer, self._continued.pop(peer).id)
            else:
                cost_keys = self._begin(*self._new.popleft())
            self._budget_keys -= cost_keys * has_job

    def _size(self, request: Declare | Inventory) -> int:
        if isinstance(request, Declare) or request.names:
            return len(request.specs if isinstance(request, Declare) else request.names)
        own = self._catalog if request.nested else self._catalog.records.get(request.scope, ())
        return len(own) + len(self._catalog.models)

    def _begin(self, client: WorkerMember, request: Declare | Inventory) -> int:
        """Return the cost, in keys."""
        if not client.present:
            return 0
        if isinstance(request, Declare) or request.names:
            self._requests.serve(client.peer, client.number or 0, client.hello.role, request)
            return self._size(request)
        records, outer = self._catalog.records, request.scope
        scopes = [one for one in records if one[: len(outer)] == outer] if request.nested else [outer]
        names = {scope: tuple(records.get(scope, ())) for scope in scopes}
        models = self._requests.models.listing(request)
        self._lists[client.peer] = itertools.chain(self._listings(request, names), models)
        cost_keys = self._size(request) // _NAMES_FOR_A_KEY + len(scopes) + len(models)
        return cost_keys + self._send_part(client.peer, request.id)

    def _listings(self, request: Inventory, names: dict[Scope, tuple[Name, ...]]) -> Iterator[Listing]:
        """A key that is deleted before its turn is left out."""
        for scope, own in names.items():
            for lo in range(0, len(own), CLIENT_REQUEST_KEYS):
                some = own[lo : lo + CLIENT_REQUEST_KEYS]
                yield from self._catalog.listing(request._replace(scope=scope, names=some, nested=False))

    def _send_part(self, peer: Peer, id: int) -> int:
        part = list(itertools.islice(self._lists[peer], CLIENT_REQUEST_KEYS))
        if not (has_more := len(part) == CLIENT_REQUEST_KEYS):
            del self._lists[peer]
        keys = tuple(one for one in part if isinstance(one, Listing))
        models = tuple(one for one in part if isinstance(one, ModelListing))
        self._send(peer, Listed(id, keys, models, has_more))
        return len(part)
