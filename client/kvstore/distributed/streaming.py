"""Streaming DiLoCo: workers train alone, and the model's fragments synchronize in turn while they do.

A sync exchanges one fragment. Without a quorum, every worker syncs at the same step, so timing changes no
number. With a quorum, the fastest worker announces each sync, the others follow at their next step, and none
waits for the result. A full sync waits for all workers, and merges every fragment.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kvserver.errors import Mismatch
from kvserver.features import Feature, conflict
from kvserver.wire.compression import checked_compression
from kvserver.wire.update_rules import Quorum
from kvstore.checks import checked_count, checked_weight
from kvstore.distributed.communicator import Communicator
from kvstore.distributed.fragments import Fragment, PendingMerge, cut_into_fragments
from kvstore.distributed.learner import LearnerArguments, LocalStep, StateDict, fill
from kvstore.distributed.local_learner import LocalLearner
from kvstore.distributed.loss_scaling import scale_if_unscaled
from kvstore.distributed.outer_optimizer import OuterOptimizer, set_outer_optimizer
from kvstore.store import lowlevel
from kvstore.torch_internals import internals
from kvstore.training.advice import advising
from kvstore.training.averaging.models import Merge

if TYPE_CHECKING:
    from torch.amp.grad_scaler import GradScaler

_FRAGMENTS = 4
_OVERLAP_STEPS = 3
# Under "topk" most of a change has yet to arrive, so a worker moves only halfway to the merged weights. Under
# a quorum its own weights may be stale, so it moves all the way.
_OWN_SHARE = 0.5
_NESTEROV = ("sgd", {"lr": 0.7, "momentum": 0.6, "nesterov": True})


def diloco(
    optimizer: Optimizer,
    model: nn.Module | None,
    sync_every: int = 20,
    fragments: int | None = None,
    overlap_steps: int | None = None,
    compression: Mapping[str, Any] | None = None,
    *,
    outer_optimizer: OuterOptimizer | None = None,
    quorum: int | Literal["all"] | None = None,
    grace: float = 1.0,
    communicator: Communicator | None = None,
) -> DiLoCo:
    """Make `optimizer` train alone, and merge the workers' models now and then. All workers call it together.

        optimizer = diloco(torch.optim.AdamW(model.parameters()), model)
        for batch in loader:
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()
        optimizer.synchronize()  # Now all workers have the same model.

    Args:
        sync_every: the steps between two exchanges of a fragment.
        fragments: how many parts the model is cut into. By default 4, or as many as there can be.
        overlap_steps: the steps for which training goes on while a fragment travels. By default 3, or as many
            as there can be.
        compression: for the changes, in both directions, as in `set_gradient_compression`.
        outer_optimizer: the server optimizer for the mean change: a name, a pair of a name and settings, or a
            torch optimizer, whose settings are read at each exchange. By default SGD with a rate of 0.7 and
            Nesterov momentum 0.6, or with "topk" plain averaging: its residual acts as a momentum.
        quorum: in an elastic job, how many workers an exchange needs, or "all". By default a majority, unless
            the job is deterministic or has an `ElasticSampler`.
        grace: how many seconds an exchange that has its quorum waits for the other workers.
        communicator: by default `mpi_communicator()`.
    """
    sync_every = checked_count("sync_every", sync_every, least=1)
    if fragments is not None and checked_count("fragments", fragments, least=1) > sync_every:
        raise Mismatch(
            f"{fragments} fragments take turns, so sync_every must be at least that, not {sync_every}"
        )
    overlap = min(_OVERLAP_STEPS, sync_every - 1) if overlap_steps is None else overlap_steps
    if checked_count("overlap_steps", overlap) >= sync_every:
        raise Mismatch(f"overlap_steps ({overlap}) must be less than sync_every ({sync_every})")
    if quorum not in (None, "all"):
        quorum = checked_count('quorum, unless it is "all",', quorum, least=1)
    settings = _DiLoCoSettings(
        sync_every, fragments and int(fragments), int(overlap), quorum, checked_weight(grace, "grace")
    )
    if outer_optimizer is None:
        outer_optimizer = "sgd" if checked_compression(compression).is_sparse else _NESTEROV
    return DiLoCo(LearnerArguments(optimizer, 0, communicator, model), settings, outer_optimizer, compression)


class _DiLoCoSettings(NamedTuple):
    sync_every: int
    fragments: int | None
    overlap_steps: int
    quorum: int | str | None
    grace: float


class DiLoCo(LocalLearner):
    """What `diloco` returns."""

    _takes_shards = True

    def __init__(
        self,
        arguments: LearnerArguments,
        settings: _DiLoCoSettings,
        outer: OuterOptimizer,
        compression: Mapping[str, Any] | None,
    ) -> None:
        super().__init__(arguments, settings._asdict(), compression)
        self._settings = settings
        self._outer = outer
        self._is_sparse = checked_compression(compression).is_sparse
        self._steps = self._job.steps
        self._read_quorum()
        count = settings.fragments or min(_FRAGMENTS, settings.sync_every, len(self._parameters))
        self._fragments = cut_into_fragments(self._parameters, self._buffers, count)
        set_outer_optimizer(self._shared.kv, outer)
        self._shared.overshoot.trained_after_step = 1 - settings.overlap_steps / settings.sync_every
        self._syncs = lowlevel.sync_points(self._shared.kv)
        self._step = 0
        self._next = 0
        """The index of the fragment that is synced next."""
        self._last_sync_step = 0
        self._load_syncs = lowlevel.sync_points(self._shared.kv.scope("loads"))
        """A worker that has loaded weights announces a sync here, at which all start a full sync."""
        self._last_full_sync = 0
        self._state_is_new = self._in_inner_step = False
        self._open()

    def step(  # type: ignore[override]
        self,
        sample_count: int | Tensor | Callable[[], Any] | None = 1,
        scaler: GradScaler | None = None,
        max_grad_norm: float | None = None,
        *,
        closure: Callable[[], Any] | None = None,
    ) -> Any:
        """Step this worker's optimizer, and send or merge the fragments that are due.

        Workers count by their `sample_count`, or by their steps without one. `step(0)` is `synchronize()`.
        `scaler.step(optimizer)` and a closure work as in torch. Returns the closure's loss, if there is one.
        """
        if callable(sample_count):
            return self.step(1, scaler, max_grad_norm, closure=sample_count)
        count = 1 if sample_count is None else sample_count
        if closure is None:
            return self._step_with(count, scaler, max_grad_norm)
        losses = []

        @torch.enable_grad()
        def evaluate() -> Any:
            losses.append(closure())
            return losses[-1]

        if count and scaler is None and max_grad_norm is None and not hasattr(self, "found_inf"):
            # An optimizer such as LBFGS calls it several times.
            self._step_with(count, None, None, lambda: self.optimizer.step(evaluate))
        else:
            evaluate()
            self._step_with(count, scaler, max_grad_norm)
        return losses[0] if losses else None

    def synchronize(self) -> None:
        """Wait for all workers to call it, and give them the same model. Call it when training ends.

        Until the others are here too, this worker goes on taking part in their exchanges.
        """
        self.step(0)

    def _found_inf(self) -> bool:
        scale_if_unscaled(self.optimizer)
        scale: Tensor | None = self.grad_scale  # type: ignore[attr-defined]
        for parameter in self._parameters.values():
            if parameter.grad is not None and scale is not None:
                parameter.grad.div_(scale.to(parameter.grad.device))
        return bool(self.found_inf)  # type: ignore[attr-defined]

    def _before_inner_step(self) -> None:
        if not self._in_inner_step:  # A subclass that calls `super().step()` runs the hooks twice.
            scale_if_unscaled(self)
            self._begin_step()
            self._handle_loads(finishing=False)
            self._in_inner_step = True

    def _after_inner_step(self) -> None:
        if self._in_inner_step:
            self._in_inner_step = False
            internals.mark_stepped(self)
            self._after_update(1)

    def _distributed_step(self, step: LocalStep) -> bool:
        self._handle_loads(finishing=not step.samples)
        if not step.samples:
            while not self._sync_all(required=True, finishing=True):
                self._steps.begin()
            return False
        self._update_alone(step)
        self._after_update(step.samples)
        return True

    def _after_update(self, samples: int) -> None:
        self._step += 1
        self._synchronized = False
        for fragment in self._fragments:
            fragment.samples += samples
        if self._job.is_solo:
            return
        if self._read_quorum() is None:
            self._apply_merges(lambda pending: pending.due <= self._step)
            if self._is_due():
                self._sync_next_fragment()
        else:
            self._step_at_own_pace()

    def _end_step(self) -> None:
        """`_sync_next_fragment` and `_sync_all` end the job's steps."""

    def _handle_loads(self, *, finishing: bool) -> None:
        """If any worker has loaded weights, make them the model before training goes on."""
        self._notice_loads(any_write=self._is_idle)
        is_wanted = (
            bool(self._loads) or self._last_full_sync < self._load_syncs.announced <= self._syncs.reached
        )
        if self._is_idle or self._state_is_new:  # The workers are in step, so it costs little to ask them.
            self._others.note_training()
            everyone = self._gather_loads()
            if self._is_idle:
                self._apply_loads(everyone)
            is_wanted = bool(everyone) and not self._is_idle
            self._is_idle = self._state_is_new = False
        if not is_wanted or finishing or self._job.is_solo:
            return
        if self._loads:
            self._load_syncs.announce(self._syncs.reached + 1)
        with advising("A worker has loaded weights. Load them on all, or after synchronize()."):
            self._sync_all(required=True)
        self._steps.begin()

    def _step_at_own_pace(self) -> None:
        self._apply_merges(lambda pending: pending.due <= self._step and pending.merge.has_arrived)
        upcoming = self._fragments[self._next]
        if self._is_due() and not (self._syncs.behind or upcoming.pending or upcoming.syncs_due):
            self._sync_next_fragment()
        self._catch_up()
        if self._syncs.boundary_wanted:
            self._sync_all(required=False)

    def _is_due(self) -> bool:
        every, count = self._settings.sync_every, len(self._fragments)
        return (
            self._step - self._last_sync_step
            >= (self._next + 1) * every // count - self._next * every // count
        )

    def _sync_next_fragment(self) -> None:
        fragment = self._fragments[self._next]
        self._syncs.advance()
        self._next, self._last_sync_step = (self._next + 1) % len(self._fragments), self._step
        fragment.syncs_due += 1
        if self._read_quorum() is not None:
            if not self._next:
                self._steps.count()
            return
        self._send(fragment, None, self._settings.overlap_steps)
        if not self._settings.overlap_steps:
            self._apply_merges(lambda _: True)
            if len(self._fragments) == 1:  # This is the same as block momentum.
                self._synchronized = True
                self._zero_momentum()
        if not self._next:
            self._steps.stepped(self)

    def _catch_up(self, *, waits: bool = False) -> None:
        """Do the syncs that others have announced. If a fragment is due several, all but one have closed."""
        while self._syncs.behind:
            self._sync_next_fragment()
            if waits:
                self._steps.begin()
        for fragment in self._fragments:
            if fragment.syncs_due and (waits or fragment.pending is None):
                self._send(fragment, self._read_quorum(), self._settings.overlap_steps)

    def _sync_all(self, *, required: bool, finishing: bool = False) -> bool:
        """Merge everything once all workers are here. Return whether all of them are `finishing`."""
        if self._job.is_solo:
            return True
        while True:
            self._catch_up(waits=True)
            if (barrier := self._syncs.barrier(required=required)).everyone:
                break
            if not (required or self._syncs.behind):
                return False
        # A full sync takes a number too, so that later announcements can be told from earlier ones.
        self._last_full_sync = self._syncs.reached = self._syncs.reached + 1
        all_finish, all_idle = map(
            all, zip(*self._gather((finishing, self._synchronized)).values(), strict=True)
        )
        self._others.note_training()
        self._notice_loads(any_write=all_finish and all_idle)
        self._merge_everything()
        if barrier.all_required:
            self._equalize()
        self._next, self._last_sync_step = 0, self._step
        self._synchronized, self._is_idle = True, all_finish
        if not barrier.all_required:
            self._steps.stepped(self)
        return all_finish

    def _merge_everything(self) -> None:
        everyone = self._gather_loads()
        self._apply_merges(lambda _: True)
        for fragment in self._fragments:
            fragment.syncs_due = 1
            self._send(fragment, None, 0, set().union(*everyone.values()))
        self._apply_merges(lambda _: True)
        if self._read_quorum() is not None:  # A worker has not counted the exchanges that it missed.
            self._samples_seen = max(self._gather(self._samples_seen).values())
        with torch.no_grad():
            for name, loaded in self._loaded.items():  # The merges have overwritten them.
                self._tensors[name].copy_(loaded)
        self._apply_loads(everyone)

    def _send(
        self, fragment: Fragment, quorum: Quorum | None, overlap_steps: int, replaced: Collection[str] = ()
    ) -> None:
        self._apply_merges(lambda pending: pending is fragment.pending)
        set_outer_optimizer(self._shared.kv, self._outer)
        self._shared.set_quorum(quorum)
        others = self._others.exchanged[self._fragments.index(fragment) :: len(self._fragments)]
        merge = self._shared.begin(
            fragment.samples, fragment.names.union(others), fragment.syncs_due - 1, replaced or self._loads
        )
        sent = self._shared.snapshot(merge) if overlap_steps or quorum else None
        fragment.pending = PendingMerge(merge, sent, self._step + overlap_steps)
        fragment.samples = fragment.syncs_due = 0

    def _apply_merges(self, is_due: Callable[[PendingMerge], bool]) -> None:
        for fragment in self._fragments:
            if (pending := fragment.pending) is not None and is_due(pending):
                self._count_samples(fragment)
                own_share = _OWN_SHARE if self._is_sparse and self._read_quorum() is None else 0
                self._install(pending.merge, pending.sent, own_share)
                fragment.pending = None

    def _merges_in_flight(self) -> list[Merge]:
        return [fragment.pending.merge for fragment in self._fragments if fragment.pending is not None]

    def _count_samples(self, fragment: Fragment) -> None:
        """Wait for a fragment's exchange. The first fragment's weights count the job's samples, once."""
        if fragment.pending is not None and (handles := fragment.pending.merge.handles):
            fragment.pending.merge.wait()
            self._samples_seen += round(min(handles[0].weight)) if fragment is self._fragments[0] else 0
            handles.clear()

    def _read_quorum(self) -> Quorum | None:
        """It is read at each step, since the script may make its sampler after the optimizer."""
        asked = self._settings.quorum
        obstacle = conflict(
            Feature.QUORUM, Feature.SAMPLER if self._steps.in_lockstep else None, *self._job.features
        )
        if obstacle and isinstance(asked, int):
            raise Mismatch(obstacle)
        return None if obstacle or isinstance(asked, str) else Quorum(asked or 0, self._settings.grace)

    def _sync_before_save_or_load(self) -> None:
        """All workers call it before their state is saved or replaced."""
        if self._read_quorum() is not None and not self._is_idle:
            self._sync_all(required=True)

    def _worker_state(self) -> StateDict:
        return {
            "layout": [sorted(fragment.names) for fragment in self._fragments],
            "position": (self._step, self._next, self._last_sync_step),
            "fragments": [fragment.state_dict() for fragment in self._fragments],
        }

    def _progress(self) -> StateDict:
        self._count_samples(self._fragments[0])
        return super()._progress()

    def _state_for_checkpoint(self, brief: bool) -> StateDict:
        self._sync_before_save_or_load()
        state = super()._state_for_checkpoint(brief)
        return {**state, "turns": self._syncs.reached} if brief else state

    def _load(self, state: StateDict) -> None:
        if (layout := self._own_part(state)["layout"]) != [sorted(one.names) for one in self._fragments]:
            raise Mismatch(
                f"the state has other fragments than this optimizer. It was saved with {len(layout)}."
            )
        if self._read_quorum() is not None:
            # The full sync must leave each worker the weights that it may have loaded with this state.
            own = {name: tensor.detach().clone() for name, tensor in self._parameters.items()}
            self._sync_before_save_or_load()
            fill(self._parameters, list(own.values()))
        for fragment in self._fragments:
            self._count_samples(fragment)
        super()._load(state)
        self._state_is_new = "workers" not in state
        if "turns" in state:
            self._last_full_sync = self._syncs.reached = state["turns"]

    def _load_worker_state(self, own: StateDict) -> None:
        self._step, self._next, self._last_sync_step = own["position"]
        for fragment, saved in zip(self._fragments, own["fragments"], strict=True):
            fragment.load_state_dict(saved)
