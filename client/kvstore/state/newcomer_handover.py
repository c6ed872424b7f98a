"""Sends the registered state from the lowest surviving rank to workers that join an elastic job late."""

import logging
from collections.abc import Collection
from typing import Any

from kvserver.errors import Mismatch, WorkerLost
from kvstore.ops.scopes import Scopes
from kvstore.state.registry import Registry, brief_state, load_state, state_text
from kvstore.state.serialization import SerializedState
from kvstore.state.transfer import StateTransfer
from kvstore.state.worker_group import WorkerGroup, run_on_all_workers

logger = logging.getLogger("kvstore")


def collect(scopes: Scopes, registry: Registry, steps: dict[str, Any]) -> list[SerializedState]:
    """Serialize the state. Every existing worker does this, since any of them may have to send it."""
    rules = [
        (scope, own.default, own.overrides, own.collectives.number) for scope, own in scopes.rules.items()
    ]
    states = {place: brief_state(obj) for place, obj in registry.in_order().items()}
    own = {"steps": steps, "rules": rules, "places": list(states), "saves": registry.known_saves}
    try:
        trees = [SerializedState(state, state_text(*place)) for place, state in states.items()]
        return [SerializedState(own, "the store's state"), *trees]
    except Mismatch as error:
        # Do not raise: the existing workers can go on without the new one, which gets the error.
        logger.error("no newcomer can enter this job: %s", error)
        return [SerializedState({"refusal": str(error)}, "")]


def transfer(scopes: Scopes, trees: list[SerializedState], newcomers: Collection[int]) -> list[Any]:
    """Return the state on the new workers, which pass no `trees`. It retries if the sender is lost."""
    roster = scopes.engine.worker.roster

    def attempt(group: WorkerGroup) -> list[Any]:
        if roster.members[group.leader] in newcomers:
            raise WorkerLost("all workers that had the job's state were lost before it had arrived")
        # The state is sent through the collective keys, so their scope number must be agreed on first.
        order = scopes[()].rules.collectives
        order.number = max(group.gather(order.number).values())
        return StateTransfer(group).send_states(trees, receives=not trees)

    return run_on_all_workers(scopes, (), "a newcomer's entry", attempt) or []


def load(scopes: Scopes, registry: Registry, received: list[Any]) -> dict[str, Any]:
    """Load the state on a new worker, while it is in solo mode. Return what was passed to `collect`."""
    own, *states = received
    if "refusal" in own:
        raise Mismatch(f"the job's state cannot be handed to a newcomer: {own['refusal']}")
    given, mine = dict(zip(own["places"], states, strict=True)), registry.in_order()
    for place in given.keys() ^ mine.keys():
        who = "this worker" if place in mine else "the others"
        raise Mismatch(
            f"only {who} registered {state_text(*place)}. Every worker must build and register the same "
            "state before kv.enter()."
        )
    for scope, default, overrides, number in own["rules"]:
        rules = scopes[scope].rules
        rules.default, rules.overrides = default, overrides
        rules.collectives.number = max(rules.collectives.number, number)
    registry.known_saves = own["saves"]
    for place, obj in mine.items():
        load_state(place, obj, given[place])
    steps: dict[str, Any] = own["steps"]
    return steps
