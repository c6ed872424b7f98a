"""What a checkpoint of a scope covers: that scope and those within it, less the keys of scratch scopes."""

from collections import defaultdict
from collections.abc import Iterable

from kvserver.core.client.operations import Key
from kvserver.core.names import COLLECTIVES
from kvserver.wire.control import Listing, Name, Scope, Spec
from kvstore.data.arguments import columns
from kvstore.engine.base import Engine
from kvstore.keys.keyspace import Keyspace, rules_of
from kvstore.keys.parts import inventory, settle
from kvstore.keys.rules import Rules
from kvstore.state.registry import Place, Stateful, registry_of


class Coverage:
    """A checkpoint names scopes relative to its own, so it can be loaded into another."""

    def __init__(self, engine: Engine, scope: Scope) -> None:
        self._engine = engine
        self._scope = scope
        self._registry = registry_of(engine)

    def relative(self, scope: Scope) -> list[str]:
        return list(scope[len(self._scope) :])

    def absolute(self, scope: list[str]) -> Scope:
        return (*self._scope, *scope)

    def has_keys_of(self, scope: Scope) -> bool:
        return self._within(scope) and scope[-1:] != (COLLECTIVES,) and not self._registry.is_scratch(scope)

    def states(self) -> dict[Place, Stateful]:
        return {place: obj for place, obj in self._registry.in_order().items() if self._within(place[0])}

    def per_rank(self, place: Place) -> bool | None:
        return self._registry.per_rank.get(place)

    def note_skipped(self, places: set[Place]) -> None:
        """The states that a load has had no use for."""
        self._registry.skipped = {
            place for place in self._registry.skipped if not self._within(place[0])
        } | places

    def rules(self) -> dict[Scope, Rules]:
        return {scope: rules for scope, rules in rules_of(self._engine).items() if self.has_keys_of(scope)}

    def drop_residuals(self) -> None:
        """Those of scratch scopes too, which is where a wrapped model's gradients travel."""
        for scope, rules in list(rules_of(self._engine).items()):
            if self._within(scope):
                rules.residuals.drop()

    def listings(self) -> list[Listing]:
        """The job's keys, whether or not this worker has used them."""
        return [listing for listing in inventory(self._engine) if self.has_keys_of(listing.scope)]

    def keys(self, listings: list[Listing]) -> list[Key]:
        """This worker's records of keys that exist."""
        for scope, specs in by_scope(listings).items():
            names: list[Name] = [spec.name for spec in specs]
            Keyspace(self._engine, scope).look_up(columns(names, None, None, 0))
        return [self._engine.worker.keys[scope][spec.name] for scope, spec in listings]

    def settle(self) -> None:
        with self._engine.core() as worker:
            known = [keys for scope, keys in worker.keys.items() if self.has_keys_of(scope)]
            keys = [key for keys in known for key in keys.values()]
        settle(self._engine, keys)

    def _within(self, scope: Scope) -> bool:
        return scope[: len(self._scope)] == self._scope


def by_scope(listings: Iterable[Listing]) -> dict[Scope, list[Spec]]:
    groups = defaultdict(list)
    for scope, spec in listings:
        groups[scope].append(spec)
    return groups
