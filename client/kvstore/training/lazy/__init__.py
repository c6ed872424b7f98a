"""Lazy reads: `step()` returns early, and whatever reads a parameter next waits for its update."""

from kvstore.training.lazy.modes import in_default_modes, uncompiled, unguarded
from kvstore.training.lazy.optimizer_state import guard_state, posing_as, set_class, unguard_state
from kvstore.training.lazy.parameters import (
    GRAD,
    Guard,
    can_guard,
    get_gradient,
    plain_class,
    register_owner,
    set_gradient,
    set_guard,
    unguard,
    watcher_of,
)
from kvstore.training.lazy.self_check import is_safe

__all__ = [
    "GRAD",
    "Guard",
    "can_guard",
    "get_gradient",
    "guard_state",
    "in_default_modes",
    "is_safe",
    "plain_class",
    "posing_as",
    "register_owner",
    "set_class",
    "set_gradient",
    "set_guard",
    "uncompiled",
    "unguard",
    "unguard_state",
    "unguarded",
    "watcher_of",
]
