"""Checkpoints at a URL, on a store that behaves as s3fs does."""

import contextlib
import gc
import threading
import weakref

import fsspec
import pytest
import torch

import kvstore
from kvserver.checkpoint import storage, tensor_files
from tests.jobs import PATIENCE_S
from tests.state.checkpoint.helpers import Box


class Buckets(fsspec.AbstractFileSystem):
    """It has no directories, and `makedirs` creates a bucket that it cannot see."""

    protocol = "buckets"

    def __init__(self):
        super().__init__()
        self.buckets, self.objects, self.creations = {"ours"}, {}, []
        self.allowed_prefix = ""
        self.on_request = lambda verb, path: None

    def ls(self, path, detail=True):
        self._request("list", path)
        below = [name[len(path) + 1 :] for name in list(self.objects) if name.startswith(f"{path}/")]
        if not below and "/" in path:
            raise FileNotFoundError(path)
        kinds = {f"{path}/{name.partition('/')[0]}": "directory" if "/" in name else "file" for name in below}
        return [{"name": name, "type": kind} if detail else name for name, kind in kinds.items()]

    def info(self, path):
        if "/" not in path:
            self._request("list", path)
            return {"name": path, "type": "directory", "size": 0}
        return {"name": path, "type": "file", "size": len(self._object("head", path))}

    def makedirs(self, path, exist_ok=False):
        if not self.exists(bucket := path.partition("/")[0]):
            self.creations.append(bucket)
            if self.allowed_prefix:
                raise PermissionError("Access Denied")
            self.buckets.add(bucket)

    def cat_file(self, path):
        return self._object("get", path)

    def pipe_file(self, path, value):
        self._request("put", path)
        self.objects[path] = value

    def rm_file(self, path):
        self._request("delete", path)
        self.objects.pop(path, None)

    def _object(self, verb, path):
        self._request(verb, path)
        if path not in self.objects:
            raise FileNotFoundError(path)
        return self.objects[path]

    def _request(self, verb, path):
        if path.partition("/")[0] not in self.buckets:
            raise FileNotFoundError("The specified bucket does not exist")
        if not f"{path}/".startswith(self.allowed_prefix):
            raise PermissionError("Access Denied")
        self.on_request(verb, path)


@pytest.fixture
def store(monkeypatch):
    buckets = Buckets(skip_instance_cache=True)
    monkeypatch.setattr(fsspec, "url_to_fs", lambda url: (buckets, url.removeprefix("buckets://")))
    return buckets


@pytest.mark.parametrize("prefix", ["", "ours/run/"])
def test_a_misspelt_bucket_is_neither_created_nor_taken_for_a_fresh_start(store, prefix):
    kv, store.allowed_prefix = kvstore.create("local"), prefix
    for call in (kv.save_checkpoint, lambda path: kv.load_checkpoint(path, missing_ok=True)):
        with pytest.raises(kvstore.CheckpointError, match="there is no bucket 'uors'"):
            call("buckets://uors/run")
    assert not store.creations


@pytest.mark.parametrize("prefix", ["", "ours/run/"])
def test_credentials_for_the_directory_alone_will_do(store, prefix, caplog):
    kv, store.allowed_prefix = kvstore.create("local"), prefix
    assert kv.load_checkpoint("buckets://ours/run", missing_ok=True) is None
    for step in (1, 2):
        kv.save_checkpoint("buckets://ours/run", torch.tensor(step))
        assert kv.load_checkpoint("buckets://ours/run") == step
    assert (len(store.objects), store.creations, caplog.messages) == (3, [], [])


def test_files_are_written_read_and_deleted_several_at_a_time(store, monkeypatch):
    """Each request for a tensor file waits until as many others are under way as the limit allows."""
    limit = storage._Remote.TRANSFERS_MAX
    together = {verb: threading.Barrier(limit, timeout=PATIENCE_S / 4) for verb in ("put", "get", "delete")}
    met = []

    def meet(verb, path):
        if verb in together and path.endswith(".safetensors") and together[verb].wait() == 0:
            met.append(verb)

    store.on_request = meet
    monkeypatch.setattr(tensor_files, "FILE_BYTES", 64)
    kv, tensors = kvstore.create("local"), list(torch.randn(2 * limit, 16))
    for _ in range(2):
        kv.save_checkpoint("buckets://ours/run", tensors)
    torch.testing.assert_close(kv.load_checkpoint("buckets://ours/run"), tensors, rtol=0, atol=0)
    assert limit > 1
    assert met == ["put"] * 4 + ["delete"] * 2 + ["get"] * 4


@pytest.mark.parametrize("fails", [False, True])
def test_a_save_keeps_no_view_of_the_state_that_step_would_have_to_wait_for(store, monkeypatch, fails):
    class Viewed(Box):
        def state_dict(self):
            views.extend(weakref.ref(one.untyped_storage()) for one in self.value)
            return super().state_dict()

    def retry_or_fail(verb, path):
        try:
            raise ConnectionResetError
        except ConnectionResetError as error:
            error.last_attempt = error  # A cycle, as in fsspec's bridge to asyncio. It holds all the callers.
            if fails and path.endswith("00001.safetensors") and verb == "put":
                raise

    store.on_request, views = retry_or_fail, []
    monkeypatch.setattr(tensor_files, "FILE_BYTES", 64)
    kv = kvstore.create("local")
    kv.register_state("box", box := Viewed([torch.ones(9) for _ in range(41)]))
    with contextlib.ExitStack() as stack:
        gc.disable()
        stack.callback(gc.enable)
        with pytest.raises(kvstore.CheckpointError) if fails else contextlib.nullcontext():
            kv.save_checkpoint("buckets://ours/run")
        box.value = None
        assert [view() is None for view in views] == [True] * 41


def test_a_file_url_is_synced_as_a_path_is(tmp_path, monkeypatch):
    syncs = []
    monkeypatch.setattr("os.fsync", lambda _: syncs.append(scheme))
    for number, scheme in enumerate(["", "file://"]):
        kvstore.create("local").save_checkpoint(f"{scheme}{tmp_path}/{number}", torch.ones(1))
    assert syncs.count("file://") == syncs.count("") > 0
