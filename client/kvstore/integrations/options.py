"""The options of `kvstore run` and `kvstore.patch()`. They travel in variables, so that children get them."""

import json
import os
from collections.abc import Callable
from typing import Any

from kvserver import environment
from kvserver.errors import Mismatch
from kvserver.wire.compression import checked_compression

_DILOCO_SETTINGS = (
    *("sync_every", "fragments", "overlap_steps", "compression", "outer_optimizer", "quorum", "grace"),
)


def read() -> dict[str, Any]:
    """Each option's value, by its name as an argument of `patch`."""
    return {name: parse(_variable(name)) for name, parse in _PARSERS.items()}


def write(**options: Any) -> None:
    """Set the variables of the options that are not None. Text has the form that a flag takes."""
    texts = {
        _variable(name): value if isinstance(value, str) else json.dumps(value)
        for name, value in options.items()
        if value is not None
    }
    before = {name: os.environ.get(name, "") for name in texts}
    os.environ.update(texts)
    try:
        read()
    except Mismatch:
        os.environ.update(before)
        raise


def _variable(name: str) -> str:
    return f"KV_{name.upper()}"


def _compression(variable: str) -> dict[str, Any] | None:
    if not environment.setting(variable):
        return None
    return checked_compression(_settings(variable, "type")).as_dict()


def _diloco(variable: str) -> dict[str, Any] | None:
    try:
        return {} if environment.switch(variable) else None
    except Mismatch:
        settings = _settings(variable, "sync_every")
    if unknown := [name for name in settings if name not in _DILOCO_SETTINGS]:
        raise Mismatch(f"diloco has no setting {unknown[0]!r}. It has {', '.join(_DILOCO_SETTINGS)}.")
    if type(every := settings.get("sync_every", 1)) is not int or every < 1:
        raise Mismatch(f"diloco's sync_every must be a whole number from 1, not {every!r}")
    if isinstance(outer := settings.get("outer_optimizer"), list):
        settings["outer_optimizer"] = tuple(outer)
    return settings


def _settings(variable: str, first: str) -> dict[str, Any]:
    """Read a JSON object, or a list such as `qbit,bits=4`, in which a bare value stands for `first`."""
    text = environment.setting(variable)
    if text.startswith("{"):
        try:
            return dict(json.loads(text))
        except ValueError as error:
            raise Mismatch(f"{text!r} is not JSON: {error}") from None
    items = (item.lower().rpartition("=") for item in text.split(",") if item.strip())
    return {name.strip().replace("-", "_") or first: _value(value.strip()) for name, _, value in items}


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _switch(variable: str) -> bool:
    return bool(environment.switch(variable))


_PARSERS: dict[str, Callable[[str], Any]] = {
    "compression": _compression,
    "approximate_clipping": _switch,
    "diloco": _diloco,
    "per_parameter": _switch,
}
NAMES = tuple(_PARSERS)
