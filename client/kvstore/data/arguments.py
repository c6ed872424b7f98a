"""Checks the arguments of the store's calls, and brings single keys and lists to one form."""

import math
import numbers
from typing import Any, NamedTuple

from kvserver.errors import Mismatch
from kvserver.limits import KEY_BYTES_MAX, SECONDS_MAX
from kvserver.wire.control import Name
from kvserver.wire.data import Op
from kvserver.wire.dtypes import DTYPE_NAMES

# A weight travels as a float, which beyond this no longer holds every whole number.
_WEIGHT_MAX = 2**53
# Below this, its product with a small value would vanish even in float64.
_WEIGHT_MIN = 1e-200
_OPS = {op.name.lower(): op for op in Op}
# Written as `list | tuple`, each would be built anew at every call.
_SEQUENCES = (list, tuple)
_LISTS = (list, tuple, range)


class Columns(NamedTuple):
    """One row for each distinct key. A value or an out is None, a tensor, or a list of at least two."""

    names: list[Name]
    values: list[Any]
    outs: list[Any]
    priorities: list[float]
    rows: list[int] | None
    """The row of each key as it was listed. None if a single key was given."""


def columns(key: Any, value: Any, out: Any, priority: Any) -> Columns:
    if not isinstance(key, _LISTS):
        name = checked_name(key)
        return Columns([name], [_devices(name, value)], [_devices(name, out)], [_priority(priority)], None)

    names = list(key)
    if not set(map(type, names)) <= {int, str}:
        names = [checked_name(name) for name in names]
    if isinstance(priority, _LISTS):
        priorities = [_priority(one) for one in _column("priorities", priority, len(names))]
    else:
        priorities = [_priority(priority)] * len(names)
    places = dict.fromkeys(names)
    if len(places) == 1:
        # However they are listed, all tensors belong to this key.
        values, outs = [_devices(names[0], value)], [_devices(names[0], out)]
        return Columns(names[:1], values, outs, [max(priorities)], [0] * len(names))

    values, outs = _tensors("values", names, value), _tensors("outs", names, out)
    if len(places) == len(names):
        return Columns(names, values, outs, priorities, list(range(len(names))))
    groups: dict[Name, list[int]] = {name: [] for name in places}
    for place, name in enumerate(names):
        groups[name].append(place)
    rows = {name: row for row, name in enumerate(groups)}
    return Columns(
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


def checked_label(what: str, name: Any) -> str:
    if not isinstance(name, str) or not name:
        raise Mismatch(f"a {what}'s name is a non-empty str, not {name!r}")
    check_sendable(name)
    return str.__str__(name)


def check_sendable(name: Name) -> None:
    if isinstance(name, int):
        if not -(2**63) <= name < 2**64:
            raise Mismatch(f"an integer key must fit in 64 bits, but one has {name.bit_length()}")
        return
    try:
        size = len(name.encode())
    except UnicodeEncodeError:
        raise Mismatch(f"{name!r:.80} cannot be a name: it is not valid Unicode") from None
    if size > KEY_BYTES_MAX:
        raise Mismatch(f"{name!r:.80}... is {size:,} bytes long, and a name may have {KEY_BYTES_MAX:,}")


def checked_op(op: Any, *allowed: Op) -> Op:
    if isinstance(op, str) and (found := _OPS.get(op)) in allowed:
        return found
    raise Mismatch(f"op must be one of {', '.join(repr(one.name.lower()) for one in allowed)}, not {op!r}")


def checked_dtype(dtype: Any) -> str:
    name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    if name not in DTYPE_NAMES:
        raise Mismatch(f"dtype {name} is not supported. Use one of {', '.join(DTYPE_NAMES)}.")
    return name


def checked_weight(weight: Any, what: str = "weight") -> float:
    number = _number(weight)
    if not 0 <= number <= _WEIGHT_MAX:
        raise Mismatch(f"{what} must be a number from 0 to 2**53, not {weight!r:.80}")
    if 0 < number < _WEIGHT_MIN:
        raise Mismatch(f"{what} must be 0 or at least {_WEIGHT_MIN:g}, not {number:g}")
    return number


def checked_count(what: str, count: Any) -> int:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or not 0 <= int(count) < 2**63:
        raise Mismatch(f"{what} must be a whole number, 0 or more, not {count!r}")
    return int(count)


def checked_seconds(what: str, seconds: Any) -> float:
    number = _number(seconds.total_seconds() if hasattr(seconds, "total_seconds") else seconds)
    if not 0 < number <= SECONDS_MAX:
        raise Mismatch(f"{what} must be a positive number of seconds, up to {SECONDS_MAX:,}, not {seconds!r}")
    return number


def _priority(priority: Any) -> float:
    number = _number(priority)
    if number != number:
        raise Mismatch(f"a priority is a number, not {priority!r:.80}")
    return number


def _number(value: Any) -> float:
    """NaN for anything but a number or a tensor of one element."""
    try:
        return math.nan if isinstance(value, (str, bytes)) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return math.nan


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
        raise Mismatch(f"key {name!r} was given an empty list, where one tensor for each device belongs")
    tensors = []
    for one in given:
        if isinstance(one, _SEQUENCES):
            one = _devices(name, one)
        if one is not None:
            tensors += one if type(one) is list else [one]
    return tensors if len(tensors) > 1 else tensors[0] if tensors else None
