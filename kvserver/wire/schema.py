"""Converts named tuples to plain msgpack arrays and back, and checks them against their annotations."""

import reprlib
from collections.abc import Callable, Sequence
from enum import IntEnum
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from kvserver.errors import ProtocolError

_Reader = Callable[[Any], Any]


class Schema:
    """The messages of one union type. A message's tag is its place in the union."""

    def __init__(self, union: UnionType) -> None:
        kinds = get_args(union)
        self.tags = {kind: tag for tag, kind in enumerate(kinds)}
        self.readers = {tag: _reader(kind) for kind, tag in self.tags.items()}
        """By tag. Each takes a message's fields, and raises what `load` catches if one is amiss."""

    def dump(self, message: tuple[Any, ...]) -> list[Any]:
        return [self.tags[type(message)], *message]

    def load(self, plain: Any) -> Any:
        try:
            return self.readers[plain[0]](plain[1:])
        except (LookupError, TypeError, ValueError) as error:
            raise ProtocolError(f"malformed message {reprlib.repr(plain)}: {problem_text(error)}") from None


def problem_text(error: Exception) -> str:
    """A short text for an error, which may hold a peer's data of any size and depth."""
    reason = error.args[0] if error.args else ""
    return f"{type(error).__name__}: {reason[:200] if isinstance(error, TypeError) else reprlib.repr(reason)}"


def _reader(annotation: Any) -> _Reader:
    origin = get_origin(annotation)
    if origin is tuple:
        item, sequence = _reader(get_args(annotation)[0]), _one_of(tuple)
        return lambda values: tuple(map(item, sequence(values)))
    if origin is UnionType:
        return _one_of(*get_args(annotation))
    if origin is not None:
        return _one_of(origin)
    if issubclass(annotation, IntEnum):
        return {member.value: member for member in annotation}.__getitem__
    if issubclass(annotation, tuple):
        return _record_reader(annotation)
    return _one_of(float, int) if annotation is float else _one_of(annotation)


def _record_reader(kind: Any) -> _Reader:
    hints = list(get_type_hints(kind).values())
    readers = [_reader(hint) for hint in hints]
    # Only tuples and enums need converting. For other fields the type is all there is to check, so each
    # combination of types is checked only once.
    converted = [(place, readers[place]) for place, hint in enumerate(hints) if _is_converted(hint)]
    proven: set[tuple[type, ...]] = set()

    def read(values: Sequence[Any]) -> Any:
        types = tuple(map(type, values))
        if types not in proven:
            for reader, value in zip(readers, values, strict=True):
                reader(value)
            proven.add(types)
        fields = list(values)
        for place, reader in converted:
            fields[place] = reader(fields[place])
        return tuple.__new__(kind, fields)

    return read


def _is_converted(annotation: Any) -> bool:
    origin = get_origin(annotation) or annotation
    return issubclass(origin, tuple | IntEnum)


def _one_of(*types: type) -> _Reader:
    def read(value: Any) -> Any:
        if type(value) not in types and (isinstance(value, int) or not isinstance(value, types)):
            raise TypeError(f"expected {types[0].__name__}, got {type(value).__name__}")
        return value

    return read
