"""Validates a manifest's contents. The checksum shows only that they have not changed since the save.

Both checks raise `ValueError`, so that a load can be refused before it has changed anything.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

from kvserver.core.names import check_sendable
from kvserver.limits import KEY_DIMENSIONS_MAX
from kvserver.wire.dtypes import DTYPE_NAMES, accumulator, dtype_name, dtype_named
from kvserver.wire.tables import BUCKET_COUNTERS, MIN_COUNT_MAX, Hashing
from kvserver.wire.update_rules import OPTIMIZERS, PER_ROW, STATE_NAMES, checked_settings

Json = dict[str, Any]
EXTRA = ""
"""The name under which `extra` is treated as a state."""
Sizes = Mapping[tuple[int, str], int]
"""The size in bytes of each tensor, by file number and tensor name."""

# In these forms, a list means any number of its item, a tuple exactly its items, a set any one of its
# types, and a dict with the key `str` any number of names with such a value.
_NAME = {int, str}
_ARRAYS = [{"bytes": int, "parts": [(int, str)]}]
_TENSORS = {str: (str, int, str)}
_PART = {"start": int, "optimizer": str, "steps": int, "tensors": _TENSORS}
_KEY = {"name": _NAME, "dtype": str, "shape": [int], "sparse": bool, "numpy": bool, "parts": [_PART]}
_STATE = {"scope": [str], "name": str, "value": object, "arrays": _ARRAYS}
_FORM = {
    "needs": [str],
    "step": int,
    "workers": int,
    "ranks": [{"rank": int, **_STATE}],
    "files": [{"name": str, "bytes": int, "crc32": int}],
    "states": [_STATE],
    "extra": {"value": object, "arrays": _ARRAYS},
    "keys": [{"scope": [str], **_KEY}],
    "optimizers": [{"scope": [str], "optimizer": str, "settings": dict, "keys": [(_NAME, dict)]}],
}
HASHED_TABLES = "tables"
"""The section, and the entry in "needs", of a checkpoint that has hashed tables."""
MEMBERS = "members"
"""In a store's own files, the names and shapes of small keys that one entry holds, end to end."""
FLAT_COLUMNS = ("id", "age", "bucket", PER_ROW)
"""A page's arrays that have one value for each row."""
_TABLES = [
    {
        "scope": [str],
        "name": _NAME,
        "dtype": str,
        "row": [int],
        "hashing": Hashing.__annotations__,
        "step": int,
        "optimizer": str,
        "steps": int,
        "pages": [{"length": int, "tensors": _TENSORS}],
    }
]
# Only a snapshot has this section.
_PUBLISHED = [{"scope": [str], "name": _NAME, "version": int, "arrays": _ARRAYS}]


def check_form(contents: Json) -> None:
    _check(contents, _FORM, "contents")
    _check(contents[HASHED_TABLES], _TABLES, HASHED_TABLES)
    _check(models := contents.get("published", []), _PUBLISHED, "published")
    keys = contents["keys"] + contents[HASHED_TABLES]
    for entry in keys + models:
        for name in (*entry["scope"], entry["name"]):
            check_sendable(name)
    for model in models:
        if len(model["arrays"]) != 1 or not 0 < model["version"] < 2**63:
            raise ValueError(f"the published model {model['name']!r:.80} has no bytes, or no version")
    for key in contents["keys"]:
        shape = key["shape"]
        if (members := key.get(MEMBERS)) is not None:
            _check(members, [(_NAME, [int])], MEMBERS)
            if [sum(max(1, math.prod(own)) for _, own in members)] != shape or len(key["parts"]) != 1:
                raise ValueError(
                    f"the keys that begin with {key['name']!r:.80} do not add up to their values"
                )
        sized = len(shape) <= KEY_DIMENSIONS_MAX and all(0 <= length < 2**63 for length in shape)
        if not sized or key["dtype"] not in DTYPE_NAMES or (key["sparse"] and not all(shape or [0])):
            raise ValueError(f"key {key['name']!r:.80} has an impossible dtype or shape")
    for table in contents[HASHED_TABLES]:
        _check_table(table)
    if len({(*key["scope"], key["name"]) for key in keys}) < len(keys):
        raise ValueError("it lists a key twice")
    for entry in contents["optimizers"]:
        for settings in (entry["settings"], *(own for _, own in entry["keys"])):
            checked_settings(entry["optimizer"], {**entry["settings"], **settings})


def _check_table(table: Json) -> None:
    hashing, row = table["hashing"], table["row"]
    counts = [table["steps"], *(hashing[name] for name in ("seed", "max_rows", "expire_after_steps"))]
    if not (
        table["dtype"] in DTYPE_NAMES
        and "float" in table["dtype"]
        and len(row) < KEY_DIMENSIONS_MAX
        and all(length > 0 for length in row)
        and table["optimizer"] in ("", *OPTIMIZERS)
        and len(hashing) == len(Hashing._fields)
        and 0 < hashing["min_count"] <= MIN_COUNT_MAX
        and 0 <= table["step"] < 2**32
        and all(0 <= count < 2**63 for count in counts)
    ):
        raise ValueError(f"table {table['name']!r:.80} has an impossible dtype, shape or setting")


def _columns(table: Json, names: Collection[str]) -> dict[str, tuple[str, int]]:
    """The dtype, and the values for each row, of the arrays that a page with these names should have."""
    if "bucket" in names:
        return {"bucket": ("int64", 1), "counters": ("uint8", BUCKET_COUNTERS)}
    wide, width = accumulator(dtype_named(table["dtype"])).name, math.prod(table["row"])
    state = [name for name in ("master", *STATE_NAMES.get(table["optimizer"], ())) if name in names]
    columns = {"id": ("int64", 1), "age": ("int64", 1), "value": (table["dtype"], width)}
    return columns | {name: (wide, 1 if name in FLAT_COLUMNS else width) for name in state}


def check_coverage(contents: Json, sizes: Sizes) -> None:
    """Check that the files' tensors fill every array and key exactly."""

    def size(file: int, name: str) -> int:
        if (file, name) not in sizes:
            raise ValueError(f"file {file} has no tensor {name!r:.80}")
        return sizes[file, name]

    for entry in (*contents["states"], *contents["ranks"], contents["extra"], *contents.get("published", [])):
        for array in entry["arrays"]:
            if "frozen" in array:
                _check(array["frozen"], str, "a frozen parameter")
            elif sum(size(*part) for part in array["parts"]) != array["bytes"]:
                raise ValueError(f"the parts of an array do not add up to its {array['bytes']:,} bytes")
    for table in contents[HASHED_TABLES]:
        for page in table["pages"]:
            found = {name: (dtype, size(*place)) for name, (dtype, *place) in page["tensors"].items()}
            if page["length"] < 1 or found != {
                name: (dtype, page["length"] * width * dtype_named(dtype).itemsize)
                for name, (dtype, width) in _columns(table, found).items()
            }:
                raise ValueError(f"table {table['name']!r:.80} has a page that does not fit")
    for key in contents["keys"]:
        dtype, end = dtype_named(key["dtype"]), 0
        for part in key["parts"]:
            counts = set()
            for slot, (name, *place) in part["tensors"].items():
                wanted = dtype if slot == "value" else accumulator(dtype)
                counts.add(size(*place) / wanted.itemsize if name == dtype_name(wanted) else 0.0)
            count = counts.pop() if len(counts) == 1 and "value" in part["tensors"] else 0.0
            progress = part["optimizer"] in ("", *OPTIMIZERS) and 0 <= part["steps"] < 2**63
            if not (count and count.is_integer() and part["start"] == end and progress):
                raise ValueError(f"key {key['name']!r:.80} has a part that does not fit, at value {end:,}")
            end += int(count)
        # An empty key is stored as one value.
        if end != max(1, math.prod(key["shape"])):
            raise ValueError(f"the parts of key {key['name']!r:.80} do not add up to its shape")


def _check(value: Any, form: Any, where: str) -> None:
    if isinstance(form, dict) and isinstance(value, dict) and str in form:
        _check(list(value.values()), [form[str]], where)
    elif isinstance(form, dict) and isinstance(value, dict) and form.keys() <= value.keys():
        for name, inner in form.items():
            if inner is not type(value[name]):  # Most are, and there may be millions.
                _check(value[name], inner, name)
    elif isinstance(form, list) and isinstance(value, list):
        for item in value:
            _check(item, form[0], where)
    elif isinstance(form, tuple) and isinstance(value, list) and len(value) == len(form):
        for item, inner in zip(value, form, strict=True):
            if inner is not type(item):
                _check(item, inner, where)
    elif not (form is object or form is type(value) or (isinstance(form, set) and type(value) in form)):
        raise ValueError(f"there is a malformed entry in {where}")
