"""Streams hashed tables between the servers and a checkpoint's files."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from kvserver.checkpoint.manifest_checks import FLAT_COLUMNS, Json
from kvserver.checkpoint.tensor_files import TensorReader, TensorWriter
from kvserver.core.worker.operations import Key
from kvserver.wire.dtypes import dtype_named
from kvserver.wire.keys import ANY_ROWS, Spec
from kvserver.wire.tables import Hashing, Page
from kvstore.connection.engine import Engine
from kvstore.ops.pushpull.keyspace import Keyspace
from kvstore.ops.stored.table_scans import TableScan, scan_table, write_table
from kvstore.ops.tables.creation import is_small
from kvstore.state.serialization import raw_bytes

Tick = Callable[[], None]


def save_table(
    engine: Engine, key: Key, scope: list[str], number: int, writer: TensorWriter, tick: Tick
) -> Json:
    """Return its entry in the manifest. `tick()` is called after each page."""
    numbers = itertools.count()

    def write(scan: TableScan) -> tuple[list[Json], list[Mapping[str, Any]]]:
        pages: list[Json] = []
        for page, (arrays, _) in zip(numbers, scan.pages(), strict=False):
            tensors = {
                name: [
                    array.dtype.name,
                    *writer.add(f"table.{number}.{name}.{page}", array.dtype.name, raw_bytes(array)),
                ]
                for name, array in arrays.items()
            }
            pages.append({"length": len(next(iter(arrays.values()))), "tensors": tensors})
            tick()
        return pages, scan.facts

    pages, of_servers = scan_table(engine, key, write, with_state=True)
    # In `dist_async` the servers may have counted differently.
    facts = max(of_servers, key=lambda facts: facts["step"])
    form = {"scope": scope, "name": key.spec.name, "dtype": key.spec.dtype, "row": list(key.spec.shape[1:])}
    return {**form, **facts, "hashing": Hashing(*facts["hashing"])._asdict(), "pages": pages}


def table_spec(entry: Json) -> Spec:
    return Spec(entry["name"], entry["dtype"], (ANY_ROWS, *entry["row"]), sparse=True)


def create_table(keys: Keyspace, entry: Json) -> None:
    spec = table_spec(entry)
    keys.create([spec], {spec.name: None}, is_small(spec, Hashing(**entry["hashing"])))


def load_table(engine: Engine, key: Key, entry: Json, reader: TensorReader, tick: Tick) -> None:
    def pages() -> Iterator[Page]:
        for page in entry["pages"]:
            arrays = {
                name: reader.tensors(file)[tensor].view(dtype_named(dtype))
                for name, (dtype, file, tensor) in page["tensors"].items()
            }
            yield Page(
                {
                    name: one if name in FLAT_COLUMNS else one.reshape(page["length"], -1)
                    for name, one in arrays.items()
                }
            )
            tick()

    facts = {name: entry[name] for name in ("step", "optimizer", "steps")}
    write_table(engine, key, {**facts, "hashing": Hashing(**entry["hashing"])}, pages())
