"""Checks the arguments of `init_table`, and makes the table."""

from collections.abc import Sequence
from typing import Any

from kvserver.core.placement import row_values
from kvserver.core.worker.operations import Key
from kvserver.errors import Mismatch
from kvserver.limits import MIB
from kvserver.wire.dtypes import dtype_named
from kvserver.wire.keys import ANY_ROWS, Name, Spec
from kvserver.wire.pages import Page
from kvserver.wire.tables import MIN_COUNT_MAX, SEED, Hashing
from kvstore.checks import checked_count, checked_dtype, checked_weight
from kvstore.connection.engine import Engine
from kvstore.ops.pushpull.keyspace import Keyspace
from kvstore.ops.stored.calls import wait_for_rounds
from kvstore.ops.stored.loads import load_pages

# A table that `max_rows` limits to this size lives on one shard, which evicts rows in their exact order.
_WHOLE_BYTES_MAX = 4 * MIB
# So does one of this many rows, however wide: a shard's share of fewer would be too small.
_WHOLE_ROWS = 4096


def checked_hashing(
    seed: int, std: float, min_count: int, max_rows: int | None, expiry: int | None
) -> Hashing:
    return Hashing(
        checked_count("seed", seed),
        checked_weight(std, "std"),
        checked_count("min_count", min_count, least=1),
        0 if max_rows is None else checked_count("max_rows", max_rows, least=1),
        0 if expiry is None else checked_count("expire_after_steps", expiry, least=1),
    )


def create(keys: Keyspace, name: Name, shape: Sequence[int | None], dtype: Any, hashing: Hashing) -> None:
    lengths = tuple(
        ANY_ROWS if length is None and not axis else checked_count("a table's length", length)
        for axis, length in enumerate(shape)
    )
    spec = Spec(name, checked_dtype(dtype), lengths, sparse=True)
    if not spec.hashed:
        if hashing != Hashing(hashing.seed, hashing.std):
            raise Mismatch(
                "min_count, max_rows and expire_after_steps need a hashed table: pass None as its length"
            )
        keys.create([spec], {name: SEED.pack(hashing.seed, hashing.std)})
        return
    if hashing.min_count > MIN_COUNT_MAX:
        raise Mismatch(f"min_count must be at most {MIN_COUNT_MAX}, not {hashing.min_count}")
    if "float" not in spec.dtype:
        raise Mismatch(f"a hashed table holds real floats, not {spec.dtype}")
    keys.create([spec], {name: hashing.pack()}, is_small(spec, hashing))
    _set_limits(keys.engine, keys.keys[name], hashing[2:])


def _set_limits(engine: Engine, key: Key, limits: tuple[float, ...]) -> None:
    """The table may be from an earlier job, checkpoint or call. They apply from this worker's next push."""
    if engine.worker.offers_values(key.scope) and not engine.worker.solo and key.limits != limits:
        wait_for_rounds(engine, [key])
        load_pages(engine, [(key, Page(facts={"limits": limits}))])
        key.limits = limits


def is_small(spec: Spec, hashing: Hashing) -> bool:
    size_bytes = hashing.max_rows * row_values(spec) * dtype_named(spec.dtype).itemsize
    return hashing.max_rows > 0 and (size_bytes <= _WHOLE_BYTES_MAX or hashing.max_rows <= _WHOLE_ROWS)
