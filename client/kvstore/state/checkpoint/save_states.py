"""Writes the main worker's registered state and `extra`, plus any other rank's that differs from it."""

import hashlib
import json
from typing import Any

from kvserver.checkpoint.manifest_checks import EXTRA, Json
from kvserver.checkpoint.tensor_files import FILE_BYTES, Progress, TensorWriter
from kvstore.ops.stored.residuals import RESIDUALS
from kvstore.state.checkpoint.scope_contents import ScopeContents
from kvstore.state.registry import StateId, brief_state, state_text
from kvstore.state.serialization import SerializedState, digest_of, dtype_name, identity_of, raw_bytes
from kvstore.state.transfer import StateTransfer
from kvstore.state.unwrapping import parameters_of, unwrapped_state
from kvstore.state.worker_group import WorkerGroup


class StateWriter:
    def __init__(self, group: WorkerGroup, covered: ScopeContents, trainable_only: bool) -> None:
        self._group = group
        self._covered = covered
        self._trainable_only = trainable_only
        self._trees: dict[StateId, SerializedState] = {}
        self._frozen: set[object] = set()
        self._digests: dict[StateId, list[str]] = {}
        """The digests of the arrays of each state that may differ by rank."""
        self._others: list[tuple[int, StateId, Any, list[Any]]] = []
        """Other ranks' states, as (rank, id, JSON, arrays). An array that we have too is just its digest."""
        self._written: dict[object, Json] = {}

    def collect(self, extra: Any) -> None:
        """Serialize states on every worker, since a `state_dict` may finish transfers or be collective."""
        group, covered = self._group, self._covered
        covered.check_loaded()
        # Ranks change in an elastic job, so it saves no per-rank state.
        compares = not group.engine.worker.elastic and group.size > 1
        for place, obj in covered.states().items():
            own = compares and covered.per_rank(place) is not False
            tree = self._trees[place] = SerializedState(
                (unwrapped_state if group.is_main or own else brief_state)(obj), state_text(*place)
            )
            if own:
                self._digests[place] = list(map(digest_of, tree.arrays))
            if self._trainable_only:
                self._frozen.update(identity_of(one) for one in parameters_of(obj) if not one.requires_grad)
        tree = self._trees[group.scope, EXTRA] = SerializedState(extra, "extra")
        if compares and (group.is_main or extra is not None):
            self._digests[group.scope, EXTRA] = list(map(digest_of, tree.arrays))
        covered.wait_for_rounds()
        unsent = group.scopes.residuals(group.scope)
        if (group.is_main or compares) and (residuals := unsent.collect(with_servers=group.is_main)):
            tree = self._trees[group.scope, RESIDUALS] = SerializedState(residuals, RESIDUALS)
            if compares:
                self._digests[group.scope, RESIDUALS] = list(map(digest_of, tree.arrays))

    def gather_per_rank_states(self) -> None:
        """Send differing states to the main worker, without the arrays that it has. All workers call it."""
        group = self._group
        own = {
            place: hashlib.sha256(json.dumps([self._trees[place].json, digests]).encode()).digest()
            for place, digests in self._digests.items()
        }
        everyone = group.gather(own)
        mains = everyone[group.leader]
        differing = {
            rank: places
            for rank, theirs in everyone.items()
            if (places := [place for place in theirs if theirs[place] != mains.get(place)])
        }
        if not differing:
            return
        known = set(
            StateTransfer(group).share_json([one for digests in self._digests.values() for one in digests])
        )
        for rank, places in differing.items():
            trees = [self._lacking(place, known) for place in places if rank == group.rank]
            received = StateTransfer(group, rank).send_states(trees, receives=group.is_main)
            self._others += [
                (rank, place, value, arrays) for place, (value, arrays) in zip(places, received, strict=False)
            ]

    def write(self, writer: TensorWriter, progress: Progress) -> Json:
        """Write the states, on the main worker. Return their part of the manifest."""
        total_bytes = sum(array.nbytes for tree in self._trees.values() for array in tree.arrays)

        def entry(place: StateId, value: Any, arrays: list[Any]) -> Json:
            listed = []
            for array in arrays:
                listed.append(by_digest[array] if isinstance(array, str) else self._write(array, writer))
                progress(min(writer.written_bytes, total_bytes), total_bytes)
            return {
                "scope": self._covered.relative(place[0]),
                "name": place[1],
                "value": value,
                "arrays": listed,
            }

        by_digest: dict[str, Json] = {}
        entries = {place: entry(place, tree.json, tree.arrays) for place, tree in self._trees.items()}
        for place, digests in self._digests.items():
            by_digest.update(zip(digests, entries[place]["arrays"], strict=True))
        ranks = [
            {"rank": rank, **entry(place, json.loads(value), arrays)}
            for rank, place, value, arrays in self._others
        ]
        return {
            "extra": entries.pop((self._group.scope, EXTRA)),
            "states": list(entries.values()),
            "ranks": ranks,
        }

    def close(self) -> None:
        """Drop the views of the model now. An exception that a store's library caught may refer to us."""
        self._trees.clear()

    def _lacking(self, place: StateId, known: set[str]) -> SerializedState:
        tree = self._trees[place]
        pairs = zip(self._digests[place], tree.arrays, strict=True)
        return SerializedState(
            [json.dumps(tree.json), [one if one in known else array for one, array in pairs]], ""
        )

    def _write(self, array: Any, writer: TensorWriter) -> Json:
        """Write an array and return its manifest entry. A tensor shared by several states is written once."""
        identity = identity_of(array)
        if identity not in self._written:
            entry: Json = {"bytes": array.nbytes, "parts": []}
            if identity in self._frozen:
                entry["frozen"] = digest_of(array)
            else:
                data = raw_bytes(array)
                for start in range(0, data.size, FILE_BYTES):
                    name = f"state.{len(self._written)}.{start}"
                    entry["parts"].append(
                        writer.add(name, dtype_name(array), data[start : start + FILE_BYTES])
                    )
            self._written[identity] = entry
        return self._written[identity]
