"""Merges the workers' models under `diloco` when a script saves, evaluates or ends.

A merge needs all workers, but a script may do any of these on rank 0 alone. So unless the call is one that
all workers must make, they vote in the process group's store. If the others have gone on, or do not come,
the worker uses its own model.
"""

from __future__ import annotations

import functools
import secrets
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch.distributed import DistError, PrefixStore  # type: ignore[attr-defined]

from kvstore.distributed import DiLoCo
from kvstore.integrations import patching
from kvstore.store import KVStore
from kvstore.torch_internals import internals
from kvstore.training import lazy

# How long a worker waits for others that have taken the same step, and for the next step of a slower one.
PATIENCE_S, _SLOW_STEP_S = 10.0, 300.0
_POLL_S = 0.01


class MergePoints:
    """One for each process. All workers construct it together."""

    def __init__(self, kv: KVStore) -> None:
        self.kv = kv
        self.in_mid_step = False
        self.shares = 0
        """How often the workers have shared their optimizers' states."""
        self._store = PrefixStore(kv.broadcast_object(secrets.token_hex(8)), internals.group_store())
        self._unmerged: dict[DiLoCo, None] = {}
        self._steps = 0
        self._voted: set[str] = set()
        self._calls, self._calls_before = Counter[str](), Counter[str]()
        self._store.set(f"steps of {kv.rank}", "0")
        kv.barrier()

    def note_step(self, learner: DiLoCo) -> None:
        self._unmerged[learner] = None
        self.in_mid_step = False
        self._steps += 1
        self._voted, self._calls, self._calls_before = set(), Counter(), self._calls
        self._store.set(f"steps of {self.kv.rank}", str(self._steps))

    @lazy.uncompiled
    def merge(self, *, all_call: bool = False) -> bool:
        """Return whether the workers now have one model. `all_call` says that every worker gets here."""
        if self._unmerged and self.all_are_here("merge", all_call=all_call):
            learners, self._unmerged = self._unmerged, {}
            for learner in learners:
                learner.synchronize()
        return not self._unmerged

    @lazy.uncompiled
    def merge_unless_routine(self, occasion: str, *, all_call: bool = False) -> bool:
        """What a script does at every step, such as reading weights for a moving average, is no occasion.

        Returns False if the workers should have merged, but did not all come.
        """
        self._calls[occasion] += 1
        return self._calls[occasion] <= self._calls_before[occasion] or self.merge(all_call=all_call)

    def all_are_here(self, purpose: str, *, all_call: bool) -> bool:
        """All workers that ask after the same step get the same answer."""
        count, verdict = f"{purpose} {self._steps} count", f"{purpose} {self._steps} verdict"
        try:
            if purpose not in self._voted:
                self._voted.add(purpose)
                if self._store.add(count, 1) == self.kv.num_workers:
                    self._store.compare_set(verdict, "", "all")
            if all_call:
                return True
            self._await(verdict)
            return self._store.compare_set(verdict, "", "some") == b"all"
        except DistError:  # The worker that hosts the store has ended.
            return False

    def _await(self, verdict: str) -> None:
        names = [f"steps of {rank}" for rank in range(self.kv.num_workers)]
        last, deadline_s = None, 0.0
        while not self._store.check([verdict]):
            steps = [int(one) for one in self._store.multi_get(names)]
            if steps != last:
                last = steps
                deadline_s = time.monotonic() + (_SLOW_STEP_S if min(steps) < self._steps else PATIENCE_S)
            if max(steps) > self._steps or time.monotonic() > deadline_s:
                return
            time.sleep(_POLL_S)


def hook_frameworks(current: Callable[[], MergePoints], share_states: Callable[..., None]) -> None:
    """Merge ahead of these methods, in each framework that the program has imported."""

    def merge() -> None:
        current().merge(all_call=True)

    def try_to_merge() -> None:
        current().merge()

    def barrier(all_call: bool) -> Callable[[], object]:
        return lambda: current().merge_unless_routine("barrier", all_call=all_call)

    save, try_to_save = (functools.partial(share_states, all_call=one) for one in (True, False))
    methods: dict[str, Callable[[], object]] = {
        "torch.distributed::barrier": barrier(False),
        "torch.distributed::destroy_process_group": try_to_merge,
        "accelerate:Accelerator:wait_for_everyone": barrier(True),
        "accelerate:Accelerator:save_state": try_to_save,
        "accelerate:Accelerator:end_training": try_to_merge,
        "transformers.trainer:Trainer:evaluate": merge,
        "transformers.trainer:Trainer:predict": merge,
        "transformers.trainer:Trainer:save_model": try_to_merge,
        "transformers.trainer:Trainer:_save_checkpoint": merge,
        "transformers.trainer:Trainer:_save_optimizer_and_scheduler": save,
        "transformers.trainer:Trainer:_finalize_training": merge,
    }
    for package in ("lightning.pytorch", "pytorch_lightning"):
        methods[f"{package}:Trainer:save_checkpoint"] = save
        methods[f"{package}.loops:_EvaluationLoop:on_run_start"] = merge
        methods[f"{package}.loops:_FitLoop:on_run_end"] = merge
    for package in ("lightning.fabric", "lightning_fabric"):
        methods[f"{package}:Fabric:save"] = save
    for path, action in methods.items():
        module, kind, name = path.split(":")
        if path not in _hooked and (owner := sys.modules.get(module)) is not None:
            _hooked.add(path)
            owner = getattr(owner, kind, None) if kind else owner
            patching.replace_method(owner, name, functools.partial(_call_after, action))


_hooked: set[str] = set()


def _call_after(
    action: Callable[[], object], method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    action()
    return method(*args, **kwargs)
