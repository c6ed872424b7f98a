"""What a checkpoint holds besides the store's keys, and which keys it leaves out."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from kvserver.errors import Mismatch
from kvserver.wire.control import Scope
from kvstore.engine.base import Engine


class Stateful(Protocol):
    def state_dict(self) -> Mapping[Any, Any]: ...

    def load_state_dict(self, state: Any, /) -> object: ...


def brief_state(obj: Stateful) -> Any:
    """Its state for use within the running job: it may leave out what the servers hold."""
    return getattr(obj, "brief_state_dict", obj.state_dict)()


@dataclass
class Registry:
    states: dict[tuple[Scope, str], Stateful] = field(default_factory=dict)
    """In order of registration, which is the order of loading."""
    scratch: set[Scope] = field(default_factory=set)

    def register(self, scope: Scope, name: str, obj: Stateful | None) -> None:
        if obj is None:
            self.states.pop((scope, name), None)
            return
        for method in ("state_dict", "load_state_dict"):
            if not callable(getattr(obj, method, None)):
                raise Mismatch(f"state {name!r}: a {type(obj).__name__} has no {method}()")
        self.states[scope, name] = obj

    def is_scratch(self, scope: Scope) -> bool:
        return any(scope[:length] in self.scratch for length in range(len(scope) + 1))


_REGISTRIES: weakref.WeakKeyDictionary[Engine, Registry] = weakref.WeakKeyDictionary()


def registry_of(engine: Engine) -> Registry:
    """Every store on an engine shares one."""
    return _REGISTRIES.setdefault(engine, Registry())
