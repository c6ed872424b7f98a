"""Carries the registered state from the lowest surviving rank to newcomers."""

import json
from collections.abc import Collection
from typing import Any

import numpy as np

from kvserver.errors import Mismatch, WorkerLost
from kvserver.wire.dtypes import Array
from kvstore.checkpoint.coverage import state_text
from kvstore.checkpoint.registry import brief_state, registry_of
from kvstore.checkpoint.team import Team, together
from kvstore.checkpoint.trees import Tree, decode, raw_bytes
from kvstore.engine.base import Engine, logger
from kvstore.keyspace import Keyspace, rules_of


class Handover:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._json: Any = None
        self._arrays: list[Array] = []
        self._trees: list[Tree] = []

    def collect(self, steps: dict[str, Any]) -> None:
        """On those who have the state. All ask for it, since any may have to send it."""
        rules = [(scope, own.default, own.overrides) for scope, own in rules_of(self._engine).items()]
        states = {place: brief_state(obj) for place, obj in list(registry_of(self._engine).states.items())}
        try:
            own = Tree({"steps": steps, "rules": rules, "places": list(states)}, "the store's state")
            self._trees = [own, *(Tree(state, state_text(*place)) for place, state in states.items())]
        except Mismatch as error:
            # The survivors need no state, and must not suffer for a newcomer.
            logger.error("no newcomer can enter this job: %s", error)
            self._trees = [Tree({"refusal": str(error)}, "")]

    def travel(self, newcomers: Collection[int]) -> None:
        """All workers call it. It starts again if the sender is lost."""
        roster = self._engine.worker.roster

        def attempt(team: Team) -> None:
            if roster.members[team.leader] in newcomers:
                raise WorkerLost("all workers that had the job's state were lost before it had arrived")
            trees = self._trees if team.is_main else []
            listing = [(tree.json, [array.nbytes for array in tree.arrays]) for tree in trees]
            self._json = json.loads(team.share_bytes(json.dumps(listing).encode()))
            sizes = [size for _, own in self._json for size in own]
            if team.is_main:
                team.share([raw_bytes(array) for tree in trees for array in tree.arrays])
            elif self._trees:
                team.attend(sum(sizes))
            else:
                self._arrays = [np.empty(size, np.uint8) for size in sizes]
                team.share(self._arrays)

        together(self._engine, (), "a newcomer's entry", attempt)

    def load(self) -> dict[str, Any]:
        """On a newcomer, while it stands apart. Returns what `collect` was given."""
        arrays = iter(self._arrays)
        own, *states = (decode(node, [next(arrays) for _ in sizes]) for node, sizes in self._json)
        if "refusal" in own:
            raise Mismatch(f"the job's state cannot be handed to a newcomer: {own['refusal']}")
        given, mine = dict(zip(own["places"], states, strict=True)), dict(registry_of(self._engine).states)
        for place in given.keys() ^ mine.keys():
            who = "this worker" if place in mine else "the others"
            raise Mismatch(
                f"only {who} registered {state_text(*place)}. Every worker must build and register the same "
                "state before kv.enter()."
            )
        for scope, default, overrides in own["rules"]:
            rules = Keyspace(self._engine, scope).rules
            rules.default, rules.overrides = default, overrides
        for place, obj in mine.items():
            try:
                obj.load_state_dict(given[place])
            except Exception as error:
                raise Mismatch(
                    f"{state_text(*place)} was refused with {type(error).__name__}: {error}"
                ) from error
        steps: dict[str, Any] = own["steps"]
        return steps
