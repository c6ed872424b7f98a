"""Lists what a scope's checkpoint covers: it and its nested scopes, except the keys of scratch ones."""

from kvserver.core.names import COLLECTIVES, ranks_of
from kvserver.core.worker.operations import Key
from kvserver.wire.keys import Listing, Name, Scope
from kvstore.ops.inventory import listed
from kvstore.ops.pushpull.arguments import key_arguments
from kvstore.ops.pushpull.scope_settings import ScopeSettings
from kvstore.ops.scopes import Scopes
from kvstore.ops.stored.calls import wait_for_rounds
from kvstore.state.checkpoint.keys import by_scope
from kvstore.state.registry import Registry, Stateful, StateId


class ScopeContents:
    """Scopes are saved relative to the checkpoint's own, so it can be loaded into a different scope."""

    def __init__(self, scopes: Scopes, registry: Registry, scope: Scope) -> None:
        self._scopes = scopes
        self._engine = scopes.engine
        self._scope = scope
        self._registry = registry

    def relative(self, scope: Scope) -> list[str]:
        return list(scope[len(self._scope) :])

    def absolute(self, scope: list[str]) -> Scope:
        return (*self._scope, *scope)

    def has_keys_of(self, scope: Scope) -> bool:
        return self._within(scope) and scope[-1:] != (COLLECTIVES,) and not self._registry.is_scratch(scope)

    def states(self) -> dict[StateId, Stateful]:
        return {place: obj for place, obj in self._registry.in_order().items() if self._within(place[0])}

    def per_rank(self, place: StateId) -> bool | None:
        """The main worker cannot save for all in a nested scope of fewer ranks, which it may not be among."""
        per_rank = self._registry.per_rank.get(place)
        return per_rank if ranks_of(place[0]) == ranks_of(self._scope) else per_rank or None

    def check_loaded(self) -> None:
        self._registry.check_loaded()

    def note_skipped(self, places: set[StateId]) -> None:
        """Record the saved states that a load skipped because they were not registered."""
        self._registry.skipped = {
            place for place in self._registry.skipped if not self._within(place[0])
        } | places

    def rules(self) -> dict[Scope, ScopeSettings]:
        return {scope: rules for scope, rules in self._scopes.rules.items() if self.has_keys_of(scope)}

    def listings(self) -> list[Listing]:
        """The job's keys, whether or not this worker has used them."""
        keys = listed(self._engine, self._scope, nested=True, with_scratch=False).keys
        return [one for one in keys if self.has_keys_of(one.scope)]

    def keys(self, listings: list[Listing]) -> list[Key]:
        """This worker's records of keys that exist."""
        for scope, specs in by_scope(listings).items():
            names: list[Name] = [spec.name for spec in specs]
            self._scopes[scope].look_up(key_arguments(names, None, None, 0))
        return [self._engine.worker.keys[scope][spec.name] for scope, spec in listings]

    def wait_for_rounds(self) -> None:
        with self._engine.core() as worker:
            known = [keys for scope, keys in worker.keys.items() if self.has_keys_of(scope)]
            keys = [key for keys in known for key in keys.values()]
        wait_for_rounds(self._engine, keys)

    def _within(self, scope: Scope) -> bool:
        return scope[: len(self._scope)] == self._scope
