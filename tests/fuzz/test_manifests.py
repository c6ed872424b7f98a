"""A damaged checkpoint is refused, and leaves the store as it was."""

import json
import shutil

import numpy as np
import pytest

import kvstore
from kvserver.checkpoint.manifest import MANIFEST, checksum, read_manifest
from kvserver.checkpoint.storage import locate
from tests.fuzz.mutations import SEEDS, damaged, mutated, seeded
from tests.state.checkpoint.helpers import Box


@pytest.fixture
def directory(checkpoint, tmp_path):
    return shutil.copytree(*checkpoint.glob("save-*"), tmp_path / "copy")


def test_damaged_bytes_of_a_manifest_never_pass_for_other_contents(directory):
    data, contents = (directory / MANIFEST).read_bytes(), read_manifest(locate(directory))
    refusals = []
    for choose, seed in seeded(2 * SEEDS):
        with seed:
            (directory / MANIFEST).write_bytes(damaged(choose, data))
            try:
                assert read_manifest(locate(directory)) == contents
            except kvstore.CheckpointError as error:
                refusals.append(str(error))
    assert len(refusals) > SEEDS
    assert all(MANIFEST in text for text in refusals)


def test_absurd_contents_under_a_right_checksum_load_or_change_nothing(directory):
    """As another program, or somebody's edit, might leave them."""
    manifest = json.loads((directory / MANIFEST).read_text())
    refused = 0
    for choose, seed in seeded():
        with seed, kvstore.create("local", timeout=10) as kv:
            contents = json.loads(json.dumps(mutated(choose, manifest["contents"], 0.7), default=len))
            crc32 = checksum(contents)
            (directory / MANIFEST).write_text(json.dumps({**manifest, "contents": contents, "crc32": crc32}))
            kv.init("small", np.full(3, 7, np.float32))
            kv.register_state("box", box := Box("as it was"))
            try:
                kv.load_checkpoint(directory, strict=False)
            except kvstore.KVStoreError:
                assert (kv.pull("small").tolist(), box.value) == ([7] * 3, "as it was")
                refused += 1
    assert refused > SEEDS / 2
