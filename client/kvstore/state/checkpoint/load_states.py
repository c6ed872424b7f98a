"""Loads registered state and `extra`, one state at a time. If any worker fails, all roll back."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from kvserver.checkpoint.manifest_checks import EXTRA, Json
from kvserver.errors import KVStoreError, Mismatch
from kvserver.limits import KIB
from kvserver.wire.dtypes import Array
from kvstore.ops.stored.residuals import RESIDUALS
from kvstore.state.checkpoint.scope_contents import ScopeContents
from kvstore.state.registry import StateId, load_state, state_text
from kvstore.state.serialization import LazyTensor, SerializedState, decode, digest_of, identity_of, raw_bytes
from kvstore.state.transfer import StateTransfer
from kvstore.state.unwrapping import parameters_of, unwrapped_state
from kvstore.state.worker_group import WorkerGroup

# Tensors up to this size are never read lazily, since a setting such as a learning rate may be one.
_READ_AT_ONCE_BYTES = KIB


class StateLoader:
    def __init__(
        self, group: WorkerGroup, covered: ScopeContents, contents: Json, read: Callable[[Json, bool], Array]
    ) -> None:
        """All workers make one. Only the main worker can call `read(array_entry, with_progress)`."""
        self._group = group
        self._covered = covered
        self._read = read
        self._objects = covered.states()
        self._workers = contents["workers"]
        self._saved: dict[StateId, dict[int | None, Json]] = {(group.scope, EXTRA): {None: contents["extra"]}}
        """Each state's entries by rank. The one under None is the main worker's, and the default."""
        for entry in (*contents["states"], *contents["ranks"]):
            place = covered.absolute(entry["scope"]), entry["name"]
            self._saved.setdefault(place, {})[entry.get("rank")] = entry
        own = [
            (place, covered.per_rank(place), getattr(obj, "loads_lazily", False) is True)
            for place, obj in self._objects.items()
        ]
        everyone = group.gather(own)
        self._holders: dict[StateId, list[int]] = {}
        self._per_rank: dict[StateId, bool | None] = {}
        self._late: set[StateId] = set()
        for rank, registered in everyone.items():
            for place, per_rank, late in registered:
                self._holders.setdefault(place, []).append(rank)
                self._per_rank[place] = per_rank
                self._late |= {place} if late else set()
        self._holders[group.scope, EXTRA] = self._holders[group.scope, RESIDUALS] = list(everyone)
        self._same_ranks = self._workers == len(everyone) and not group.engine.worker.elastic
        self._frozen: dict[str, Any] = {}

    def lacking(self) -> list[str]:
        """The registered states that the checkpoint cannot restore."""
        return [
            state_text(*place) + f" for {len(self._holders[place])} workers" * (place in self._saved)
            for place, ranks in self._holders.items()
            if place[1] != RESIDUALS and not all(self._entry(place, rank) for rank in ranks)
        ]

    def unused(self) -> set[StateId]:
        """The saved states that no worker has registered, except those whose tensors another state loads."""

        def parts(place: StateId) -> set[str]:
            return {str(array) for entry in self._saved[place].values() for array in entry["arrays"]}

        used = {part for place in self._saved.keys() & self._holders for part in parts(place)}
        unused = (place for place in self._saved if place not in self._holders)
        return {place for place in unused if not parts(place) or not parts(place) <= used}

    def merged(self) -> list[str]:
        """The states that were saved per rank, but that every worker will now load from the main worker's."""
        places = [
            place for place, entries in self._saved.items() if len(entries) > 1 and not self._same_ranks
        ]
        return [state_text(*place) if place[1] else "extra" for place in places if place[1] != RESIDUALS]

    def load(self) -> tuple[Any, Any]:
        """Load the states, and return `extra` and the saved residuals."""
        group, rank = self._group, self._group.rank
        objects = {place: obj for place, obj in self._objects.items() if self._entry(place, rank)}
        group.on_all(lambda: self._find_frozen(list(objects)))
        extra, residuals = self._fetch((group.scope, EXTRA)), self._fetch((group.scope, RESIDUALS))
        before = group.on_all(
            lambda: {place: self._copy(unwrapped_state(obj)) for place, obj in objects.items()}
        )

        def apply(place: StateId, state: Any) -> None:
            if place in objects:
                load_state(place, objects[place], state)
                self._covered.wait_for_rounds()

        places = [
            place for place in self._holders if place in self._saved and place[1] not in (EXTRA, RESIDUALS)
        ]
        try:
            for place in places:
                group.on_all(functools.partial(apply, place, self._fetch(place)))
        except KVStoreError as error:
            group.engine.worker.check()
            try:
                for place in places:
                    group.on_all(functools.partial(apply, place, before.get(place)))
            except Mismatch as second:
                raise Mismatch(
                    f"{error}\nThe earlier state could not be put back either: {second}"
                ) from error
            raise
        return extra, residuals

    def _entry(self, place: StateId, rank: int) -> Json | None:
        entries, per_rank = self._saved.get(place, {}), self._per_rank.get(place)
        if self._same_ranks and per_rank is not False:
            return entries.get(rank, entries.get(None))
        return None if per_rank else entries.get(None)

    def _fetch(self, place: StateId) -> Any:
        """Return this worker's saved value of a state. All workers take part in sending every rank's."""
        group, me, value = self._group, self._group.rank, None
        entries = {rank: entry for rank in self._holders[place] if (entry := self._entry(place, rank))}
        for entry in {id(one): one for one in entries.values()}.values():
            own = self._fetch_entry(entry, place in self._late, receives=entries.get(me) is entry)
            value = own if entries.get(me) is entry else value
        group.confirm()
        return value

    def _fetch_entry(self, entry: Json, late: bool, *, receives: bool) -> Any:
        group, listed = self._group, entry["arrays"]
        sizes = {
            number: array["bytes"]
            for number, array in enumerate(listed)
            if "frozen" not in array and not (late and array["bytes"] > _READ_AT_ONCE_BYTES)
        }

        def make() -> dict[int, Array]:
            if group.is_main:
                return {number: self._read(listed[number], True) for number in sizes}
            return {number: np.empty(size, np.uint8) for number, size in sizes.items() if receives}

        def array(number: int, one: Json) -> Array | LazyTensor:
            if "frozen" in one:
                return raw_bytes(self._frozen[one["frozen"]])
            return (
                carried[number]
                if number in carried
                else LazyTensor(functools.partial(self._read, one, False))
            )

        carried = group.on_all(make)
        if receives or group.is_main:
            StateTransfer(group).share(list(carried.values()))
        else:
            StateTransfer(group).skip(sum(sizes.values()))
        return group.on_all(
            lambda: decode(entry["value"], [array(*one) for one in enumerate(listed)]) if receives else None
        )

    def _find_frozen(self, places: list[StateId]) -> None:
        """Find the frozen parameters that the checkpoint left out, by digest, in the current models."""
        rank = self._group.rank
        wanted = {
            array["frozen"]: (place, array["bytes"])
            for place in (*places, (self._group.scope, EXTRA))
            for array in (self._entry(place, rank) or {}).get("arrays", ())
            if "frozen" in array
        }
        sizes = {size_bytes for _, size_bytes in wanted.values()}
        for obj in self._objects.values() if wanted else ():
            for parameter in parameters_of(obj):
                if (
                    parameter.nbytes in sizes
                    and (digest := digest_of(values := parameter.detach())) in wanted
                ):
                    # Clone a trainable parameter: it may match by chance, and is about to be overwritten.
                    self._frozen[digest] = values.clone() if parameter.requires_grad else values
        if absent := wanted.keys() - self._frozen.keys():
            raise Mismatch(
                f"{state_text(*wanted[min(absent)][0])} was saved with trainable_only=True, and "
                f"{len(absent)} of its frozen parameters have other values here. Load the same base model "
                "first. Nothing was loaded."
            )

    def _copy(self, state: Any) -> Any:
        """Copy a state for rollback. The copy is on the host, since a GPU may have no room for it."""
        try:
            tree = SerializedState(state, "")
        except Mismatch:
            # A state may be unserializable until it is loaded, as a lazy module's is.
            return copy.deepcopy(state)
        unchanged = set(map(identity_of, self._frozen.values()))
        arrays = [
            raw_bytes(one) if identity_of(one) in unchanged else raw_bytes(one).copy() for one in tree.arrays
        ]
        return decode(tree.json, arrays)
