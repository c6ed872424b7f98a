"""Tracks the objects registered for checkpoints, and the scratch scopes whose keys are not saved."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from kvserver.core.names import in_scope
from kvserver.errors import CheckpointError, Mismatch
from kvserver.wire.keys import Scope
from kvstore.state.loading import load_unwrapped
from kvstore.state.unwrapping import unwrap

StateId = tuple[Scope, str]
"""A state's scope and name."""


class Stateful(Protocol):
    def state_dict(self) -> Mapping[Any, Any]: ...

    def load_state_dict(self, state: Any, /) -> object: ...


def brief_state(obj: Stateful) -> Any:
    """The state to send within the running job. It may omit what the servers already hold."""
    return getattr(obj, "brief_state_dict", unwrap(obj).state_dict)()


def load_state(place: StateId, obj: Stateful, state: Any) -> None:
    try:
        load_unwrapped(obj, state)
    except CheckpointError:
        raise
    except Exception as error:
        raise Mismatch(f"{state_text(*place)} was refused with {type(error).__name__}: {error}") from error


def state_text(scope: Scope, name: str) -> str:
    return f"state {name!r}{in_scope(scope)}"


@dataclass
class Registry:
    states: dict[StateId, Stateful] = field(default_factory=dict)
    per_rank: dict[StateId, bool | None] = field(default_factory=dict)
    skipped: set[StateId] = field(default_factory=set)
    """The states that a checkpoint had, and that were not registered when it was loaded."""
    scratch: set[Scope] = field(default_factory=set)
    known_saves: dict[bytes, list[str]] = field(default_factory=dict)
    """For each checkpoint directory, the saves that this job knows of. Every worker has a copy."""

    def register(self, scope: Scope, name: str, obj: Stateful | None, per_rank: bool | None = None) -> None:
        if obj is None:
            self.states.pop((scope, name), None)
            self.per_rank.pop((scope, name), None)
            return
        for method in ("state_dict", "load_state_dict"):
            if not callable(getattr(obj, method, None)):
                raise Mismatch(f"state {name!r}: a {type(obj).__name__} has no {method}()")
        self.states[scope, name], self.per_rank[scope, name] = obj, per_rank

    def check_loaded(self) -> None:
        """Raise if a saved state was registered too late to load. Call it before using or saving state."""
        if self.skipped and (late := self.skipped & self.states.keys()):
            raise Mismatch(
                f"{state_text(*min(late))} is in the checkpoint, but was made after load_checkpoint, and so "
                "has its initial values. Load after wrapping and registering everything, or with "
                "strict=False."
            )

    def in_order(self) -> dict[StateId, Stateful]:
        """The states in load order. A copy, since the garbage collector may unregister one at any time."""
        return dict(
            sorted(self.states.copy().items(), key=lambda item: getattr(item[1], "loads_last", False) is True)
        )

    def is_scratch(self, scope: Scope) -> bool:
        return any(scope[:length] in self.scratch for length in range(len(scope) + 1))
