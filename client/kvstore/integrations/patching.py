"""Ways into a framework that offers no hook where we need one."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around the import of a framework."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. kvstore.integrations.{extra} needs `pip install 'kvserver[{extra}]'`.", name=error.name
        ) from error


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """For a framework that builds an object by name in the middle of a long method, with no way to choose."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def replace_method(owner: object, name: str, replacement: Callable[..., Any]) -> None:
    """Call `replacement(the original, *its arguments)` from now on, if this version has the method."""
    if (original := getattr(owner, name, None)) is not None:

        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(owner, name, call)
