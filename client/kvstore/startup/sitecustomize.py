"""Makes a Python process take over torch's DDP as soon as it imports torch.

Python imports this file by itself, in the program and in every process that the program starts. So it loads
nothing but the standard library: a script may set `OMP_NUM_THREADS` and the like before its own imports.
"""

import atexit
import contextlib
import importlib
import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

FOLDER = os.path.dirname(os.path.abspath(__file__))
LIGHTNING_PACKAGES = ("lightning.pytorch", "pytorch_lightning", "lightning.fabric", "lightning_fabric")

# The path of a file that the program's first process makes, and that any process deletes on using the store.
_UNUSED = "KVSTORE_UNUSED_FILE"
_RANKS = ("RANK", "KV_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


def start() -> None:
    when_imported("torch", lambda _: _call("kvstore.takeover.activation", "replace_ddp"))
    for package in LIGHTNING_PACKAGES:
        when_imported(package, lambda name: _call("kvstore.integrations.strategies", "register", name))
    is_first = _UNUSED not in os.environ
    if is_first:
        with contextlib.suppress(OSError):
            descriptor, os.environ[_UNUSED] = tempfile.mkstemp(prefix="kvstore-unused-")
            os.close(descriptor)
    atexit.register(_say_if_unused, os.getpid() if is_first else None)


def say(text: str) -> None:
    """Write a line that must show however the program has set up its logging."""
    print(f"kvstore: {text}", file=sys.stderr, flush=True)


def note_use() -> bool:
    """Note that the program has used the store. Return whether that is news."""
    try:
        os.unlink(os.environ[_UNUSED])
    except (KeyError, OSError):
        return False
    return True


def when_imported(name: str, callback: Callable[[str], object]) -> None:
    """Call `callback(name)` once that module has been imported, which may be now."""
    if sys.modules.get(name) is not None:
        callback(name)
    else:
        sys.meta_path.insert(0, _ImportWatcher(name, callback))


class _ImportWatcher:
    def __init__(self, name: str, callback: Callable[[str], object]) -> None:
        self._name, self._callback = name, callback

    def find_spec(self, name: str, *args: Any) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = [one for one in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(one, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, *args) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_call(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    self._callback(name)

            spec.loader.exec_module = execute_and_call  # type: ignore[method-assign]
        return spec


def _call(module: str, function: str, *args: str) -> None:
    if importlib.util.find_spec("kvstore") is None:
        say(f"it is not installed for {sys.executable}, so that process runs as before.")
    else:
        getattr(importlib.import_module(module), function)(*args)


def _say_if_unused(first_pid: int | None) -> None:
    factory = sys.modules.get("kvstore.store.factory")
    if factory is not None and factory.has_joined():
        note_use()
        return
    rank = next(filter(None, map(os.environ.get, _RANKS)), "0")
    if os.getpid() == first_pid and note_use() and rank == "0" and not hasattr(sys, "last_value"):
        say(
            "this program never used the store, and ran as before. What kvstore takes over is "
            "DistributedDataParallel on two or more workers, and not FSDP, DeepSpeed or a script's own "
            "all_reduce."
        )


def _run_other_sitecustomize() -> None:
    """This file hides the one that Python would have run."""
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != FOLDER]
    this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__) is not None:
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    start()
    _run_other_sitecustomize()
