"""Validates the arguments of the store's calls, and normalizes single keys and lists of keys."""

import numbers
from typing import Any, NamedTuple

from kvserver.errors import Mismatch
from kvserver.wire.data import Op
from kvserver.wire.keys import Name
from kvstore.checks import checked_priority

_OPS = {op.name.lower(): op for op in Op}
# Constants, because `list | tuple` would be rebuilt at every call.
_SEQUENCES = (list, tuple)
_LISTS = (list, tuple, range)


class KeyArguments(NamedTuple):
    """One row for each distinct key. A value or an out is None, a tensor, or a list of at least two."""

    names: list[Name]
    values: list[Any]
    outs: list[Any]
    priorities: list[float]
    rows: list[int] | None
    """The row of each key as it was listed. None if a single key was given."""


def key_arguments(key: Any, value: Any, out: Any, priority: Any) -> KeyArguments:
    if not isinstance(key, _LISTS):
        name = checked_name(key)
        return KeyArguments(
            [name], [_devices(name, value)], [_devices(name, out)], [checked_priority(priority)], None
        )

    names = list(key)
    if not set(map(type, names)) <= {int, str}:
        names = [checked_name(name) for name in names]
    if isinstance(priority, _LISTS):
        priorities = [checked_priority(one) for one in _column("priorities", priority, len(names))]
    else:
        priorities = [checked_priority(priority)] * len(names)
    places = dict.fromkeys(names)
    if len(places) == 1:
        # There is only one key, so all the tensors belong to it, however they are nested.
        values, outs = [_devices(names[0], value)], [_devices(names[0], out)]
        return KeyArguments(names[:1], values, outs, [max(priorities)], [0] * len(names))

    values, outs = _tensors("values", names, value), _tensors("outs", names, out)
    if len(places) == len(names):
        return KeyArguments(names, values, outs, priorities, list(range(len(names))))
    groups: dict[Name, list[int]] = {name: [] for name in places}
    for place, name in enumerate(names):
        groups[name].append(place)
    rows = {name: row for row, name in enumerate(groups)}
    return KeyArguments(
        list(groups),
        [_devices(name, [values[place] for place in group]) for name, group in groups.items()],
        [_devices(name, [outs[place] for place in group]) for name, group in groups.items()],
        [max(priorities[place] for place in group) for group in groups.values()],
        [rows[name] for name in names],
    )


def checked_name(key: Any) -> Name:
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, numbers.Integral) and not isinstance(key, bool):
        return int(key)
    raise Mismatch(f"a key is an int or a str, but {key!r:.80} is a {type(key).__name__}")


def checked_op(op: Any, *allowed: Op) -> Op:
    if isinstance(op, str) and (found := _OPS.get(op)) in allowed:
        return found
    raise Mismatch(f"op must be one of {', '.join(repr(one.name.lower()) for one in allowed)}, not {op!r}")


def _column(what: str, given: Any, count: int) -> list[Any]:
    if not isinstance(given, _LISTS):
        raise Mismatch(f"a list of {count} keys needs a list of {what}, not a {type(given).__name__}")
    if len(given) != count:
        raise Mismatch(f"a list of {count} keys needs {count} {what}, not {len(given)}")
    return list(given)


def _tensors(what: str, names: list[Name], given: Any) -> list[Any]:
    if given is None:
        return [None] * len(names)
    column = _column(what, given, len(names))
    if any(issubclass(kind, _SEQUENCES) for kind in set(map(type, column))):
        return [_devices(name, one) for name, one in zip(names, column, strict=True)]
    return column


def _devices(name: Name, given: Any) -> Any:
    if not isinstance(given, _SEQUENCES):
        return given
    if not given:
        raise Mismatch(f"key {name!r} was given an empty list. Pass one tensor for each device.")
    if len(given) == 1:
        return _devices(name, given[0])
    tensors = []
    for one in given:
        if isinstance(one, _SEQUENCES):
            one = _devices(name, one)
        if one is not None:
            tensors += one if type(one) is list else [one]
    return tensors if len(tensors) > 1 else tensors[0] if tensors else None
