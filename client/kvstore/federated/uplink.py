"""A member's side of a tier: fetches models, sends changes, and rejoins after losing the connection."""

import contextlib
import logging
import time
from collections.abc import Iterator
from typing import Any

from kvserver.errors import JobEnded, KVStoreError, ServerLost, Timeout, WorkerLost
from kvserver.transport.address import Address, process_label
from kvserver.transport.reachability import find
from kvstore.checks import checked_seconds
from kvstore.federated.local_model import LocalModel, ModelLayout
from kvstore.federated.protocol import LAYOUT_STATE, Announcement, JoinOptions, RoundReport
from kvstore.store import KVStore
from kvstore.training.averaging.models import SharedModel

logger = logging.getLogger("kvstore")

# The server of a failed aggregator answers for a few seconds more, and refuses everybody.
_ATTEMPTS_MAX = 30
_RETRY_PAUSE_S = 0.5
# Any rank but 0, which is the aggregator's. Without one, `create` would take the launcher's.
_MEMBER_RANK = 1


class Uplink:
    """Close it with a `with` statement. Without a given `local`, it builds one from the top's layout."""

    _shared: SharedModel
    _announced: Announcement

    def __init__(
        self, address: str, access: JoinOptions, rejoin_timeout: float, local: LocalModel | None
    ) -> None:
        self.local = local
        self.version = 0
        """How many times the local model has been replaced by a newer one."""
        self.missed_final_model = False
        """Training is over, and the local model is not the final one."""
        self._address = Address.parse(address)
        self._access = access
        self._rejoin_timeout_s = min(checked_seconds("rejoin_timeout", rejoin_timeout), access.timeout_s)
        self._kv: KVStore | None = None
        self._standby: KVStore | None = None
        """A second connection that has not entered the job. It learns of the job's end if we are dropped."""
        self._losses = 0
        """The connections lost since the job was last entered."""
        self._stale = True

    def fetch(self) -> int | None:
        """Wait for the next round, fetch its model, and return its number. None: training is over."""
        while True:
            try:
                with self._rejoin_on_loss():
                    return self._fetch()
            except JobEnded:
                logger.warning(
                    "training at %s has ended, and its last model cannot be fetched", self._address
                )
                self.missed_final_model = True
                return None

    def send(self, report: RoundReport, touched: bool = True) -> None:
        """End the round. `touched`: the local model may differ from what was fetched."""
        self._stale = touched
        if report.samples and (name := self._shared.not_finite()):
            problem = f"{name!r} has inf or NaN, or a change too large to send"
            logger.warning("round %s: %s, so this update is left out", self._announced.round, problem)
            report = RoundReport(0, left_out=(*report.left_out, f"{process_label()}, where {problem}"))
        with self._rejoin_on_loss():
            assert self._kv is not None
            self._kv.barrier()
            total = RoundReport.total(self._kv.all_gather_object(tuple(report)))
            if total and total.samples and self._announced.top:
                self._shared.pushpull(report.samples)
                self._note_new_model()
            elif total and total.samples:
                self._shared.push(report.samples).wait()

    def __enter__(self) -> "Uplink":
        return self

    def __exit__(self, *cause: Any) -> None:
        for kv in (self._standby, self._kv):
            if kv is not None:
                with contextlib.suppress(KVStoreError):
                    kv.__exit__(*cause)
        self._standby = self._kv = None

    def _fetch(self) -> int | None:
        kv = self._kv
        if kv is None:
            kv = self._enter()
        else:
            kv.next_step()
        while (announced := kv.broadcast_object()) is None:
            if kv.is_main:
                raise JobEnded("the aggregator has left")
            kv.next_step()
        self._announced = Announcement(*announced)
        name, settings = self._announced.optimizer
        self._shared.kv.set_optimizer(name, **settings)
        if self._announced.timed and self._announced.round is not None and self._standby is None:
            self._standby = self._connect()
        if self._announced.broadcast:
            self._shared.broadcast()
            self._note_new_model()
        elif self._stale:
            self._shared.pull()
            self._note_new_model()
        if self._announced.round is None:
            with contextlib.suppress(WorkerLost, ServerLost):
                kv.barrier()
        return self._announced.round

    def _enter(self) -> KVStore:
        kv = self._kv = self._standby or self._connect()
        self._standby = None
        kv.register_state(LAYOUT_STATE, layout := ModelLayout())
        kv.enter()
        self.local = self.local or LocalModel.blank(layout)
        self.local.layout.check(layout)
        self._shared = self.local.shared_in(kv)
        self._stale, self._losses = True, 0
        return kv

    def _connect(self) -> KVStore:
        if self._losses:
            time.sleep(_RETRY_PAUSE_S)
            try:
                find(self._address, self._rejoin_timeout_s, time.monotonic())
            except Timeout as error:
                raise Timeout(f"the aggregator did not come back, or training has ended: {error}") from None
        kv = self._access.join(str(self._address), _MEMBER_RANK)
        if not kv.joined_late:
            # We connected before the aggregator did. Reconnect, since only a late joiner gets the layout.
            kv.close()
            kv = self._access.join(str(self._address), _MEMBER_RANK)
        return kv

    def _note_new_model(self) -> None:
        self._stale, self.version = False, self.version + 1

    @contextlib.contextmanager
    def _rejoin_on_loss(self) -> Iterator[None]:
        """Swallow a lost worker or server and close the connection, so that the next `fetch` rejoins."""
        try:
            yield
        except (WorkerLost, ServerLost) as error:
            self._losses += 1
            if self._losses > _ATTEMPTS_MAX:
                raise
            if self._losses == 1:
                logger.warning("rejoining the aggregator at %s: %s", self._address, error)
            kv, self._kv = self._kv, None
            if kv is not None:
                with contextlib.suppress(KVStoreError):
                    kv.close()
