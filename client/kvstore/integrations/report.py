"""Tells the user of a framework or of `kvstore run` that kvstore is at work, and at the end what it did."""

from __future__ import annotations

import atexit
import multiprocessing.util
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch.optim import Optimizer

from kvserver.observe.stats import Stats, size_text
from kvstore.startup.sitecustomize import say
from kvstore.store import KVStore, lowlevel
from kvstore.torch_internals import internals
from kvstore.training import lazy
from kvstore.training.lazy_step import LazyStep
from kvstore.training.parallel import DistributedDataParallel
from kvstore.training.shards.tensors import local

# Shares of the training time: a wait that is worth a change, and one that only `diloco` would end.
_NOTABLE_WAIT, _LONG_WAIT = 0.05, 0.75


class _TrainingReport:
    def __init__(self, kv: KVStore, approximate: bool, is_local: bool) -> None:
        self.kv, self.approximate, self.is_local = kv, approximate, is_local
        self.gradient_bytes = 0
        self.full_step: str | None = None
        """The name of an optimizer that waits for all gradients."""

    def end(self) -> None:
        stats = self.kv.stats()
        if not self.gradient_bytes:
            say("no optimizer of torch's stepped a model that was using the store.")
            return
        sent = lowlevel.job(self.kv).sent_bytes * stats.packing_ratio
        saved = max(self.gradient_bytes - sent, 0)
        waited_s = stats.wait_s * max(stats.steps, 1)
        share = stats.wait_s / stats.step_s if stats.step_s else 0
        say(f"rank 0 spent {waited_s:,.1f} s waiting, {share:.0%} of its training time.")
        say(
            f"it sent {size_text(sent)} for {size_text(self.gradient_bytes)} of gradients, and so saved "
            f"{size_text(saved)} ({saved / self.gradient_bytes:.0%})."
        )
        say(self._advice(stats, share))

    def _advice(self, stats: Stats, wait_share: float) -> str:
        link_is_the_limit = not lowlevel.job(self.kv).on_one_host and 2 * stats.wait_sending_s >= stats.wait_s
        if wait_share < _NOTABLE_WAIT:
            return "the transfers are hidden behind the compute, so no change would gain much."
        if self.is_local:
            change = "a larger sync_every for diloco, or compression for it." if link_is_the_limit else None
        elif link_is_the_limit and wait_share > _LONG_WAIT:
            change = (
                '--diloco 20, or diloco={"sync_every": 20}. It sends a twentieth, and changes the numbers.'
            )
        elif 2 * stats.clip_waits > stats.clip_steps and not self.approximate:
            change = (
                f"--approximate-clipping, or approximate_clipping=True. Clipping waited for all gradients in "
                f"{stats.clip_waits:,} of {stats.clip_steps:,} steps."
            )
        elif self.full_step:
            change = (
                f"--per-parameter, or per_parameter=True, if {self.full_step} updates each parameter alone."
            )
        elif link_is_the_limit and not self.kv.gradient_compression:
            change = "--compression qbit,bits=8, or a store with that compression. It sends a quarter."
        else:
            change = None
        return f"what would gain most is {change}" if change else stats.advice


_report: _TrainingReport | None = None
_counted: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def begin(wrapper: DistributedDataParallel, approximate: bool, diloco: Mapping[str, Any] | None) -> None:
    """Call it for each wrapper. Rank 0 speaks of the first in its job."""
    global _report
    kv = wrapper.kv
    if kv.rank or (_report is not None and lowlevel.job(_report.kv) is lowlevel.job(kv)):
        return
    _report = _TrainingReport(kv, approximate, diloco is not None)
    at_clean_exit(_report.end)
    compression = kv.gradient_compression if diloco is None else diloco.get("compression")
    how = ["diloco"] * (diloco is not None) + ["approximate clipping"] * approximate
    how += [f"{compression['type']} compression"] if compression else []
    size = size_text(sum(one.nbytes for one in wrapper.parameters() if one.requires_grad))
    say(
        f"training {type(internals.uncompiled(wrapper.module)).__name__} ({size} of gradients) on "
        f"{kv.num_workers} workers in place of torch's DDP, with {' and '.join(how) or 'the same numbers'}."
    )


def count_steps(optimizer: Optimizer) -> None:
    """Count the gradients that this optimizer applies."""
    if _report is not None and optimizer not in _counted:
        _counted.add(optimizer)
        held = [one for group in optimizer.param_groups for one in group["params"]]
        size = sum(local(one).nbytes for one in held if one.requires_grad)
        if (own := LazyStep.of(optimizer)) is not None and not own._independent:
            _report.full_step = optimizer.__class__.__name__

        @lazy.uncompiled
        def count(*_: object) -> None:
            assert _report is not None
            _report.gradient_bytes += size

        optimizer.register_step_post_hook(count)


def at_clean_exit(function: Callable[[], object]) -> None:
    """Call `function` when this process ends without an exception, before its store closes."""

    def call() -> None:
        error = sys.exc_info()[1] or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
        if error is None or isinstance(error, SystemExit):
            function()

    # A `multiprocessing` child runs its finalizers first, and may never run `atexit`. Each runs only once.
    atexit.register(multiprocessing.util.Finalize(None, call, exitpriority=1))
