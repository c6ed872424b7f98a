"""Writes keys, published models or a table's rows to a safetensors file, holding little at a time."""

import contextlib
import functools
import logging
import os
import secrets
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

from kvserver.checkpoint.storage import Location, locate, sync_directory
from kvserver.checkpoint.tensor_files import FILE_BYTES, file_header, item_bytes, read_metadata
from kvserver.errors import KVStoreError, Mismatch
from kvserver.wire.dtypes import Buffer
from kvserver.wire.pages import Columns
from kvstore.checks import checked_count
from kvstore.ops.stored.scans import Scan, scan
from kvstore.ops.tables.calls import TableKey
from kvstore.ops.tensors.conversion import is_sparse
from kvstore.state.serialization import dtype_name, raw_bytes

logger = logging.getLogger("kvstore")

_NUMBER = "export"


class Exported(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    chunks: Callable[[], Iterable[Buffer]]

    @classmethod
    def whole(
        cls, name: str, dtype: str, shape: tuple[int, ...], nbytes: int, read: Callable[[], Any]
    ) -> "Exported":
        def chunks() -> Iterator[Buffer]:
            if (dtype_name(value := read()), tuple(value.shape)) != (dtype, shape):
                raise Mismatch(f"{name!r} was replaced during the export. Try again.")
            yield raw_bytes(value).data

        return cls(name, dtype, shape, nbytes, chunks)


def tensors_in(state: Any, prefix: str = "") -> Iterator[Exported]:
    """The dense tensors of a state dict. Names of nested dicts are joined by dots."""
    if isinstance(state, Mapping):
        for name, value in state.items():
            yield from tensors_in(value, f"{prefix}.{name}" if prefix else str(name))
    elif hasattr(state, "dtype") and not is_sparse(state):
        value = state.detach() if hasattr(state, "detach") else state[...]
        yield Exported.whole(prefix, dtype_name(value), tuple(value.shape), value.nbytes, lambda: value)
    else:
        logger.warning("%r is no dense tensor, and is left out", prefix)


def write_safetensors(path: Path, tensors: list[Exported], metadata: dict[str, str] | None = None) -> None:
    """The file appears whole, or not at all, even after a power cut."""
    names = {"__metadata__"}
    for tensor in tensors:
        if tensor.name in names:
            raise Mismatch(
                f"the file cannot have the name {tensor.name!r} again. Export fewer keys at a time."
            )
        names.add(tensor.name)
    tensors = sorted(tensors, key=lambda tensor: -item_bytes(tensor.dtype))
    # Not the process id, which workers in different containers share.
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with _naming(path):
            with draft.open("wb") as file:
                file.write(file_header((tensor[:4] for tensor in tensors), metadata))
                for tensor in tensors:
                    file.writelines(tensor.chunks())
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
            sync_directory(path.parent)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def export_table(table: TableKey, path: Any, since: Any, zero_id: int | None = None) -> int:
    """Return the export's number. The row of `zero_id` is written as zeros."""
    key, target, base = table.key, _local_path("path", path), _export_number(since)
    forms = {
        "id": ("ids", "int64", ()),
        "value": ("rows", key.spec.dtype, key.spec.shape[1:]),
        "dropped": ("dropped", "int64", ()),
    }
    with contextlib.ExitStack() as cleanup, _naming(target):
        # The header needs the lengths, which are known only at the end.
        spools = {name: cleanup.enter_context(tempfile.TemporaryFile(dir=target.parent)) for name in forms}
        counts = dict.fromkeys(forms, 0)

        def spool(opened: Scan) -> int:
            for name, file in spools.items():
                counts[name] = file.seek(file.truncate(0))
            for _, (arrays, _) in opened.pages():
                if zero_id is not None and "id" in arrays:
                    arrays = {**arrays, "value": arrays["value"].copy()}
                    arrays["value"][arrays["id"] == zero_id] = 0
                for name, array in arrays.items():
                    spools[name].write(raw_bytes(array).data)
                    counts[name] += len(array)
            return opened.number

        number = scan(table.keys.engine, [key], Columns.VALUES, spool, since=base, after_pushes=True)
        tensors = [
            Exported(
                saved,
                dtype,
                (counts[name], *row),
                spools[name].tell(),
                functools.partial(_chunks_of, spools[name]),
            )
            for name, (saved, dtype, row) in forms.items()
        ]
        write_safetensors(target, tensors, {_NUMBER: str(number)} | ({"since": str(base)} if base else {}))
    return number


def _chunks_of(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    return iter(lambda: file.read(FILE_BYTES), b"")


def _export_number(since: Any) -> int:
    if since is None:
        return 0
    if not isinstance(since, str | os.PathLike):
        return checked_count("since, unless it is a path,", since, least=1)
    try:
        with _local_path("since", since).open("rb") as file:
            return checked_count("its number", int(read_metadata(file)[_NUMBER]), least=1)
    except OSError as error:
        raise KVStoreError(f"cannot read the earlier export {since}: {error.strerror}") from None
    except (LookupError, TypeError, ValueError):
        raise Mismatch(f"{since} is not the export of a table") from None


def _local_path(what: str, path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or type(location := locate(path)) is not Location:
        raise Mismatch(f"{what} must be the path of a local file, not {path!r:.200}")
    return Path(location.path)


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, KVStoreError):
            raise
        raise KVStoreError(f"cannot write {path}: {error.strerror}") from None
