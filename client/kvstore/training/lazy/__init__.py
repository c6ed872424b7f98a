"""Lazy reads: `step()` returns early, and whatever reads a parameter next waits for its update."""

from kvstore.training.lazy.compiler import let_compiler_accept_guards
from kvstore.training.lazy.modes import in_default_modes, uncompiled, unguarded
from kvstore.training.lazy.optimizer_state import guard_state, members_imitating, set_class, unguard_state
from kvstore.training.lazy.parameters import (
    GRAD,
    WATCHER,
    Guard,
    Watcher,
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
