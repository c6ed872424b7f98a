"""The coordinator's list of keys. It places each once, and holds every worker to the same shape and dtype."""

from typing import NamedTuple

from kvserver.core.names import key_text, mismatch_text, spec_text, unknown_key
from kvserver.core.placement import Placer, slots
from kvserver.errors import KVStoreError, Mismatch, ProtocolError
from kvserver.limits import KEY_DIMENSIONS_MAX, KEY_VALUES_MAX, KEYS_MAX
from kvserver.wire.control import Declare, Intent, Layout, Listing, Name, Scope, Spec
from kvserver.wire.dtypes import DTYPE_NAMES


class Conflict(Exception):
    """Two workers introduced a key in different forms. Neither is more right, and one has begun a round."""


class _Record(NamedTuple):
    layout: Layout
    rank: int


class Catalog:
    def __init__(self, placer: Placer) -> None:
        self.placer = placer
        self._records: dict[tuple[Scope, Name], _Record] = {}

    def __len__(self) -> int:
        return len(self._records)

    def listing(self) -> tuple[Listing, ...]:
        return tuple(Listing(scope, record.layout.spec) for (scope, _), record in self._records.items())

    def declare(self, rank: int, request: Declare, first: int = 0) -> tuple[Layout, ...] | None:
        """Return the keys' layouts, or None while they wait for rank `first`. An error changes nothing."""
        scope, intent = request.scope, request.intent
        if not request.specs:
            raise ProtocolError("a declaration of no keys")
        new = [spec for spec in request.specs if not self._check(rank, scope, intent, spec)]
        if len(self._records) + len(new) > KEYS_MAX:
            raise KVStoreError(f"a job holds at most {KEYS_MAX:,} keys")
        # Before they start to wait for rank 0, so that all ranks are refused alike.
        if new and self.placer.limits_bytes:
            self._check_room(scope, new)
        if new and intent is Intent.INIT and rank != first:
            return None
        for spec in new:
            layout = Layout(spec, intent is Intent.INIT, self.placer.place(scope, spec))
            self._records[scope, spec.name] = _Record(layout, rank)
        return tuple(self._records[scope, spec.name].layout for spec in request.specs)

    def _check_room(self, scope: Scope, specs: list[Spec]) -> None:
        trial = self.placer.trial()
        for spec in specs:
            servers = {trial.server_of[piece.server] for piece in trial.place(scope, spec)}
            for server in servers & trial.limits_bytes.keys():
                needed, limit = trial.memory_bytes[server], trial.limits_bytes[server]
                if needed > limit:
                    raise KVStoreError(
                        f"{key_text(scope, spec.name)} of {spec_text(spec)} does not fit. Server {server} "
                        f"would need {needed:,} bytes for its values and their running totals, and has "
                        f"--max-memory {limit:,}, of which {self.placer.memory_bytes[server]:,} are in use. "
                        "Raise that limit, or add servers."
                    )

    def _check(self, rank: int, scope: Scope, intent: Intent, spec: Spec) -> bool:
        """Return whether the key exists."""
        record = self._records.get((scope, spec.name))
        if record is None:
            if intent is Intent.LOOK_UP or not spec.dtype:
                raise unknown_key(scope, spec.name, rank)
            if (
                spec.dtype not in DTYPE_NAMES
                or len(spec.shape) > KEY_DIMENSIONS_MAX
                or any(length < 0 for length in spec.shape)
                or (spec.sparse and not all(spec.shape or [0]))
            ):
                raise ProtocolError(f"a key of {spec_text(spec)}")
            if slots(spec) > KEY_VALUES_MAX:
                raise Mismatch(f"{key_text(scope, spec.name)} of {spec_text(spec)} is too large for any job")
            return False
        known = record.layout.spec
        # Only `init` says whether a key is sparse: a dense tensor may go with either kind.
        if spec.dtype and spec != (
            known if intent is Intent.INIT or spec.sparse else known._replace(sparse=False)
        ):
            if intent is Intent.INTRODUCE and not record.layout.initialised:
                raise Conflict(
                    f"{key_text(scope, spec.name)}: rank {record.rank} passed {spec_text(known)}, but rank "
                    f"{rank} passed {spec_text(spec)}. All workers must use the same shape and dtype."
                )
            raise Mismatch(mismatch_text(scope, rank, known, spec))
        return True
