"""Reads and writes the manifest, which lists what a checkpoint holds and in which tensor files."""

import contextlib
import json
import re
import zlib
from collections.abc import Iterator

from kvserver import __version__
from kvserver.checkpoint.manifest_checks import HASHED_TABLES, Json, Sizes, check_coverage, check_form
from kvserver.checkpoint.storage import Location
from kvserver.errors import CheckpointError

MANIFEST = "manifest.json"
FORMAT = "kvstore-checkpoint"
VERSION = 2
SAVED_AS = "saved_as"
FIRST_CHANGE = "first_change"
"""In a store's snapshot: the number from which on the entries in `changes/` came after it."""
# The features that this release accepts in a manifest's "needs". A later release adds one when an older
# reader would lose data by skipping it.
_FEATURES = frozenset({HASHED_TABLES, FIRST_CHANGE})
FILE_NAMES = {1: re.compile(r"kv-[0-9a-f]{16}-\d{5,}\.safetensors"), 2: re.compile(r"\d{5,}\.safetensors")}


class TooNew(CheckpointError):
    pass


def read_manifest(checkpoint: Location) -> Json:
    """Verify a manifest's checksum, and return its contents converted to the current format version."""
    path = checkpoint / MANIFEST
    with _reported_as_damage(path):
        manifest = json.loads(path.read())
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise CheckpointError(f"{path} is not the manifest of a kvstore checkpoint")
    version, contents = manifest.get("version"), manifest.get("contents")
    if isinstance(version, int) and version > VERSION:
        raise _too_new(path, f"has format version {version}")
    with _reported_as_damage(path):
        if (
            version not in (1, 2)
            or not isinstance(contents, dict)
            or manifest.get("crc32") != checksum(contents)
        ):
            raise ValueError("its version or its checksum is wrong")
        if version == 1:
            contents = {"step": 0, **contents, "needs": [], "workers": 1, "ranks": []}
        if isinstance(needs := contents.get("needs"), list) and (unknown := set(map(str, needs)) - _FEATURES):
            raise _too_new(path, f"holds {min(unknown)!r:.80}")
        contents.setdefault(HASHED_TABLES, [])
        check_form(contents)
        if not all(
            FILE_NAMES[version].fullmatch(file["name"]) and len(file) == 3 for file in contents["files"]
        ):
            raise ValueError("it lists a file that no checkpoint has")
    return contents


def read_saved_name(folder: Location) -> str | None:
    """The name that the checkpoint in `folder` was saved under, or "" if unknown. None if it holds none."""
    with contextlib.suppress(CheckpointError, AttributeError, LookupError, RecursionError, ValueError):
        manifest = json.loads((folder / MANIFEST).read())
        if manifest.get("format") == FORMAT:
            return str(manifest["contents"].get(SAVED_AS, ""))
    return None


def frozen_digests(contents: Json) -> set[str]:
    """The parameters that `trainable_only` has left out."""
    states = (*contents["states"], *contents["ranks"], contents["extra"])
    return {str(array["frozen"]) for state in states for array in state["arrays"] if "frozen" in array}


def write_manifest(checkpoint: Location, contents: Json, *, atomically: bool = False) -> None:
    contents = {**contents, "needs": [feature for feature in sorted(_FEATURES) if contents.get(feature)]}
    manifest = {"format": FORMAT, "version": VERSION, "crc32": checksum(contents), "contents": contents}
    path = checkpoint / MANIFEST
    (path.write_atomically if atomically else path.write)([json.dumps(manifest).encode(), b"\n"])


def check_tensors(checkpoint: Location, contents: Json, sizes: Sizes) -> None:
    """Check that the tensor files hold what the manifest lists."""
    with _reported_as_damage(checkpoint / MANIFEST):
        check_coverage(contents, sizes)


def checksum(contents: Json) -> int:
    return zlib.crc32(json.dumps(contents, separators=(",", ":"), sort_keys=True).encode())


def _too_new(path: Location, how: str) -> TooNew:
    return TooNew(f"{path} {how}, which is newer than this kvserver ({__version__}) can read. Upgrade it.")


@contextlib.contextmanager
def _reported_as_damage(path: Location) -> Iterator[None]:
    try:
        yield
    except (ValueError, OverflowError, RecursionError) as error:
        raise CheckpointError(f"{path} is damaged: {error}") from None
