"""Carries the registered state from the lowest surviving rank to newcomers."""

from collections.abc import Collection
from typing import Any

from kvserver.errors import Mismatch, WorkerLost
from kvstore.engine.base import Engine, logger
from kvstore.keys.keyspace import Keyspace, rules_of
from kvstore.state.courier import Courier
from kvstore.state.registry import brief_state, load_state, registry_of, state_text
from kvstore.state.team import Team, together
from kvstore.state.trees import Tree


class Handover:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._trees: list[Tree] = []
        self._received: list[Any] = []

    def collect(self, steps: dict[str, Any]) -> None:
        """On those who have the state. All ask for it, since any may have to send it."""
        rules = [
            (scope, own.default, own.overrides, own.collectives.number)
            for scope, own in rules_of(self._engine).items()
        ]
        states = {place: brief_state(obj) for place, obj in registry_of(self._engine).in_order().items()}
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
            # The state travels through the keys of `all_reduce`, so their place cannot be part of it.
            order = Keyspace(self._engine, ()).rules.collectives
            order.number = max(team.gather(order.number).values())
            self._received = Courier(team).carry(self._trees, receives=not self._trees)

        together(self._engine, (), "a newcomer's entry", attempt)

    def load(self) -> dict[str, Any]:
        """On a newcomer, while it stands apart. Returns what `collect` was given."""
        own, *states = self._received
        if "refusal" in own:
            raise Mismatch(f"the job's state cannot be handed to a newcomer: {own['refusal']}")
        given, mine = dict(zip(own["places"], states, strict=True)), registry_of(self._engine).in_order()
        for place in given.keys() ^ mine.keys():
            who = "this worker" if place in mine else "the others"
            raise Mismatch(
                f"only {who} registered {state_text(*place)}. Every worker must build and register the same "
                "state before kv.enter()."
            )
        for scope, default, overrides, number in own["rules"]:
            rules = Keyspace(self._engine, scope).rules
            rules.default, rules.overrides = default, overrides
            rules.collectives.number = max(rules.collectives.number, number)
        for place, obj in mine.items():
            load_state(place, obj, given[place])
        steps: dict[str, Any] = own["steps"]
        return steps
