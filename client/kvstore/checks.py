"""Validates the numbers and names that users pass. Each check returns a plain value or raises `Mismatch`."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

from kvserver.core.names import check_sendable
from kvserver.errors import Mismatch
from kvserver.limits import SECONDS_MAX
from kvserver.wire.dtypes import DTYPE_NAMES

# A weight is sent as a float64, which cannot represent every integer above this.
_WEIGHT_MAX = 2**53
# A smaller weight times a small value would underflow, even in float64.
_WEIGHT_MIN = 1e-200


def checked_label(what: str, name: Any) -> str:
    if not isinstance(name, str) or not name:
        raise Mismatch(f"a {what}'s name is a non-empty str, not {name!r}")
    check_sendable(name)
    return str.__str__(name)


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


def checked_count(what: str, count: Any, least: int = 0, most: int = 2**63 - 1) -> int:
    """A float will do if it is whole, as 1e6 is."""
    whole = isinstance(count, numbers.Integral) or (
        isinstance(count, numbers.Real) and _number(count).is_integer()
    )
    if isinstance(count, bool) or not whole or int(count) < least:
        raise Mismatch(f"{what} must be a whole number, {least} or more, not {count!r}")
    if int(count) > most:
        raise Mismatch(f"{what} must be a whole number from {least} to {most:,}, not {count!r}")
    return int(count)


def checked_ranks(ranks: Any, workers: int) -> list[int]:
    listed = ranks.tolist() if hasattr(ranks, "tolist") else ranks
    if isinstance(listed, str | bytes) or not isinstance(listed, Iterable):
        raise Mismatch(f"ranks must be a list of whole numbers, not {ranks!r:.80}")
    chosen = [checked_count("each of the ranks", rank, most=workers - 1) for rank in listed]
    if not chosen or len(set(chosen)) < len(chosen):
        raise Mismatch(f"ranks must name at least one worker, and none twice, but is {chosen!r:.80}")
    return chosen


def checked_seconds(what: str, seconds: Any) -> float:
    number = _number(seconds.total_seconds() if hasattr(seconds, "total_seconds") else seconds)
    if not 0 < number <= SECONDS_MAX:
        raise Mismatch(f"{what} must be a positive number of seconds, up to {SECONDS_MAX:,}, not {seconds!r}")
    return number


def checked_priority(priority: Any) -> float:
    number = _number(priority)
    if number != number:
        raise Mismatch(f"a priority is a number, not {priority!r:.80}")
    return number


def _number(value: Any) -> float:
    """Convert a number or a one-element tensor to a float. Anything else gives NaN."""
    try:
        return math.nan if isinstance(value, (str, bytes)) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return math.nan
