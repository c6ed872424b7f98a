"""Formats keys and ranks for errors and logs. Text that came from a user is always quoted."""

import functools
import re
from collections.abc import Iterable

from kvserver.errors import Mismatch, UnknownKey
from kvserver.limits import FIRST_CLIENT, KEY_BYTES_MAX
from kvserver.wire.control import Gather
from kvserver.wire.keys import Name, Scope, Spec

COLLECTIVES = ""
"""The scope of an `all_reduce` key ends with a number and then this name, which users cannot choose."""

_RANKS_SHOWN_MAX = 16
_RANKS_IN_NAME = re.compile(r".* \(ranks (\d{1,5}(?:,\d{1,5})*)\)", re.DOTALL | re.ASCII)


def name_with_ranks(name: str, ranks: Iterable[int]) -> str:
    """The name of a scope of some workers. So each message, record and error with it has its ranks."""
    return f"{name} (ranks {','.join(map(str, sorted(ranks)))})"


@functools.lru_cache(maxsize=1024)
def ranks_of(scope: Scope) -> tuple[int, ...]:
    """The job's ranks that take part in a scope, in order. Empty if all do."""
    named = next(filter(None, map(_RANKS_IN_NAME.fullmatch, reversed(scope))), None)
    return tuple(map(int, named[1].split(","))) if named else ()


def taking_part(scope: Scope, active: set[int]) -> set[int]:
    """The workers that a scope's collective calls need."""
    return set(ranks_of(scope)) or active


def model_scope(serial: int) -> Scope:
    """Where the bytes of a published model are. Users can choose neither end of it."""
    return "", str(serial), ""


def is_model_scope(scope: Scope) -> bool:
    return scope[:1] == ("",)


def rank_text(rank: int) -> str:
    return "a client" if rank >= FIRST_CLIENT else f"rank {rank}"


def in_scope(scope: Scope) -> str:
    return f" in scope {'/'.join(scope)!r}" if scope else ""


def key_text(scope: Scope, name: Name) -> str:
    if is_model_scope(scope):
        return f"published model {name!r}"
    if scope[-1:] == (COLLECTIVES,):
        return f"all_reduce of {name}{in_scope(scope[:-2])}"
    return f"key {name!r}{in_scope(scope)}"


def spec_text(spec: Spec) -> str:
    return f"{'sparse ' if spec.sparse else ''}{spec.dtype} of shape {spec.shown_shape}"


def mismatch_text(scope: Scope, rank: int, expected: Spec, got: Spec) -> str:
    hint = " Only `init(..., sparse=True)` makes a key that takes sparse tensors."
    return (
        f"{key_text(scope, expected.name)}, {rank_text(rank)}: expected {spec_text(expected)}, "
        f"got {spec_text(got)}. A key keeps the shape and dtype of its first use, on every rank."
        f"{hint if got.sparse and not expected.sparse else ''}"
    )


def unknown_key(scope: Scope, name: Name, rank: int) -> UnknownKey:
    if rank >= FIRST_CLIENT:
        return UnknownKey(f"{absent_text(scope, name)}, or has no value yet.")
    return UnknownKey(
        f"{key_text(scope, name)}, rank {rank}: it has no value yet. Call init, broadcast or pushpull first."
    )


def absent_text(scope: Scope, name: Name) -> str:
    hint = " (for what `kvstore ls` shows as a/b, use key 'b' of scope('a'))" * ("/" in str(name))
    return f"{key_text(scope, name)}{hint} does not exist"


def gather_text(request: Gather) -> str:
    return request.channel + in_scope(request.scope)


def ranks_text(ranks: Iterable[int]) -> str:
    ordered = sorted(ranks)
    text = ", ".join(f"rank {rank}" for rank in ordered[:_RANKS_SHOWN_MAX])
    more = len(ordered) - _RANKS_SHOWN_MAX
    return f"{text} and {more} more" if more > 0 else text


def left_text(ranks: Iterable[int]) -> str:
    return (
        f"{ranks_text(ranks)} left the job without taking part. If workers have different numbers of "
        "batches, run the training loop inside `with model.join():`."
    )


def ranks_in(mask: int) -> tuple[int, ...]:
    return tuple(rank for rank in range(mask.bit_length()) if mask >> rank & 1)


def mask_of(ranks: Iterable[int]) -> int:
    return sum(1 << rank for rank in ranks)


def check_sendable(name: Name) -> None:
    if isinstance(name, int):
        if not -(2**63) <= name < 2**64:
            raise Mismatch(f"an integer key must fit in 64 bits, but this one needs {name.bit_length()}")
        return
    try:
        size = len(name.encode())
    except UnicodeEncodeError:
        raise Mismatch(f"{name!r:.80} cannot be a name: it is not valid Unicode") from None
    if size > KEY_BYTES_MAX:
        raise Mismatch(f"{name!r:.80}... is {size:,} bytes long, but the limit is {KEY_BYTES_MAX:,}")
