"""Clips and unscales each mean gradient as it arrives, so that neither has to wait for all of them."""

import functools
import logging
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from kvserver.features import Feature
from kvstore.store import HostCopy, KVStore, lowlevel, to_array
from kvstore.torch_internals import internals
from kvstore.training import lazy
from kvstore.training.exchange.background import Background
from kvstore.training.exchange.norms.arithmetic import (
    EPSILON,
    clip_by,
    multiply_by,
    norms_of,
    total_norm,
    way_to_norms,
)
from kvstore.training.exchange.norms.early_norm import EarlyNorm, NormCheck, NormOfShards
from kvstore.training.exchange.norms.sketch import LocalNorms, Measures, Summary, sketch_width
from kvstore.training.exchange.parameters.groups import Bucket, Group
from kvstore.training.exchange.parameters.slot import Slot
from kvstore.training.exchange.replica_checks.per_round import ReplicaCheck
from kvstore.training.shards.place import ShardPlace

logger = logging.getLogger("kvstore")

# Clipping is ruled out if the norm is this far below the limit. It is 50 standard deviations of the estimate,
# and also covers torch's own rounding, which reaches several percent for a large tensor on the CPU.
_MARGIN = 1.1


@dataclass(eq=False)
class _Clip:
    max_norm: float
    norm_type: float
    approximate: bool
    check: NormCheck | None  # None once its result has been read.
    result: Tensor | None  # The norm that the script was given. None once its value is written.
    factor: float | None = 1.0  # None: it depends on the true norm.
    norms: dict[Slot, Tensor] = field(default_factory=dict)
    true_norm: HostCopy | NormOfShards | None = None  # On its way to the host, unless it was waited for.


class GradientScaling:
    """Measures a round's gradients as they leave, and scales the means when they arrive."""

    def __init__(
        self,
        kv: KVStore,
        everyone: KVStore,
        place: ShardPlace,
        background: Background,
        finish: Callable[[bool], None],
    ) -> None:
        """`finish` is called when a norm is read. It completes the transfers: all, or those that are back."""
        self.enabled = False
        """Whether `backward()` returns before the means are there. Otherwise there is nothing to gain."""
        self.in_use = False
        self.slots: Collection[Slot] = ()
        """The parameters of the last round."""
        self._gradient_store = kv
        self._kv = everyone.scope("norms")
        self._place = place
        self._background = background
        self._finish = finish
        self._rounds = 0
        self._replica_check: ReplicaCheck | None = None
        self.must_estimate = False
        """Whether clipping by the true norm in some steps would make the numbers depend on timing.

        That matters in a deterministic job, and under a codec, whose mean may have quite another norm.
        """
        self._norms_differ = kv.elastic
        """Whether workers may differ in the last bits of a mean's norm. Anyone may join an elastic job."""
        self._wanted: Measures | None = None
        self._local: LocalNorms | None = None
        self._measured: LocalNorms | None = None
        self._summary: Callable[[], Summary] | None = None
        self._unscale: Tensor | None = None
        self._clip: _Clip | None = None
        self._to_scale: set[Slot] = set()
        self._unclipped: list[_Clip] = []
        """The steps that went on without their true norm, until that is known."""

    @property
    def expected(self) -> bool:
        """Whether the script may clip or unscale this round. In the first, we cannot know yet."""
        return self.in_use or (self.enabled and self._rounds == 1)

    @property
    def clips(self) -> bool:
        return self._clip is not None

    @property
    def will_measure(self) -> bool:
        """Whether the next round's gradients are worth measuring."""
        return self._wanted is not None or (self.enabled and not self._rounds)

    def compare_norms(self, parameters: Iterable[Tensor]) -> None:
        """Learn whether all workers compute a norm alike, as unlike GPUs do not. All workers call it."""
        if not self._norms_differ and self._place.shards == 1:
            with lazy.in_default_modes():
                ways = {way_to_norms(device) for device in {one.device for one in parameters}}
            found = self._kv.all_gather_object(sorted(ways))
            self._norms_differ = any(one != found[0] for one in found)

    def common_norm(self, norm: Tensor) -> Tensor:
        """One norm for all workers, so that they clip by the same factor. All workers call it."""
        if not self._norms_differ:
            return norm
        mean = self._kv.pushpull(
            "norm", norm.to("cpu", torch.float64).reshape(1), priority=math.inf, op="mean"
        )
        return torch.as_tensor(mean[0], dtype=norm.dtype, device=norm.device)

    def norm_of_all_shards(self, own: Tensor, norm_type: float) -> Tensor:
        """`own` is the norm of this worker's shard. All workers call it, or else `clip`."""
        if self._place.shards == 1:
            return own
        return own.new_full((), *NormOfShards(self._kv, self._place, self._background, own, norm_type).wait())

    def counts(self, slot: Slot) -> bool:
        """Whether this worker's copy of a gradient is the one that counts in the model's norm."""
        return slot.name not in self._place.repeated

    def begin_round(self, slots: list[Slot], measured: list[Group], check: ReplicaCheck | None) -> None:
        """`measured` has the groups of `slots`, or none if this worker expects to wait for the means."""
        self.slots, self._local, self._summary, self._replica_check = slots, None, None, check
        self._unscale, self._clip, self._to_scale = None, None, set()
        if measured and self.will_measure:
            sizes: dict[Hashable, int] = {}
            for group in measured:
                bucket = group.bucket
                sizes |= (
                    {bucket: bucket.values} if bucket else {one: one.layout.values for one in group.slots}
                )
            measures, place = self._wanted or Measures(sketch=True, overflow=True), self._place
            self._local = LocalNorms(sizes, measures, place.number * place.values_max, self._model_values())
        self._rounds += 1

    def measure(self, which: Slot | Bucket, gradient: Tensor | None) -> None:
        if self._local is None or gradient is None:
            return
        if not self._place.repeated or self.counts(which if isinstance(which, Slot) else which.slots[0]):
            with lazy.in_default_modes():
                if isinstance(which, Slot) and not gradient.is_sparse:
                    gradient = which.layout.on_wire(gradient)
                self._local.add(which, gradient)

    def measure_later(self, slot: Slot) -> Callable[[Tensor], None]:
        """What measures the rest of an embedding's gradient in the background, even after the round's end."""
        local = self._local
        if local is None:
            return lambda _: None
        return functools.partial(local.add, slot, second=True)

    def end_measuring(self) -> None:
        self._measured, self._local = self._local, None

    def overflowed(self, untouched: bool) -> bool | None:
        """Whether any worker's gradient overflowed, or None if only the means can tell. All workers call it.

        `untouched` says that the script has not seen or changed a gradient since the backward pass.
        """
        if self._gradient_store.gradient_compression == {"type": "fp16"}:  # It may overflow on the way.
            return None
        self._want(overflow=True)
        check = self._check(untouched, lambda measures: measures.overflow, with_sketch=False)
        early = check.wait() if check else EarlyNorm()
        # A float32 norm is finite only if the values are under 10¹⁹, so their sum is finite too.
        return early.overflowed if early.overflowed or math.isfinite(early.bound) else None

    def unscale(self, factor: Tensor) -> None:
        self._unscale = factor if self._unscale is None else self._unscale * factor
        self._to_scale = set(self.slots)

    def clip(self, max_norm: float, norm_type: float, approximate: bool, untouched: bool) -> Tensor | None:
        """Clip the means when they come, and return their norm. None: the caller must wait and clip them.

        All workers call it, unless there is no limit and the workers get the means.
        """
        # The workers measure their gradients before a codec changes them, so that gives only an estimate.
        if (is_lossy := bool(self._gradient_store.gradient_compression)) and not approximate:
            return None
        on_servers = any(slot.transfer.updated_in is not None for slot in self.slots)
        self.must_estimate |= approximate and (
            is_lossy or Feature.DETERMINISTIC in lowlevel.job(self._kv).features
        )
        check = None
        if max_norm < math.inf or on_servers:
            self._want(norm_type=norm_type)
            if norm_type == 2 and (approximate or on_servers):
                self._want(sketch=True)
            check = self._check(untouched, lambda measures: measures.norm_type == norm_type, norm_type == 2)
            untouched &= check is not None
        if not untouched:
            return None
        with lazy.in_default_modes():
            parameters = [slot.parameter for slot in self.slots]
            dtype = functools.reduce(torch.promote_types, {one.dtype.to_real() for one in parameters})
            result = torch.empty((), dtype=dtype, device=parameters[0].device)
        self._clip, self._to_scale = _Clip(max_norm, norm_type, approximate, check, result), set(self.slots)
        guard = _NormGuard(functools.partial(self._await_norm, self._clip))
        lazy.set_guard(result, lazy.Guard.VALUE_AND_GRADIENT, guard)
        # A later read may be by this worker alone, so what needs the others cannot be put off.
        if check is not None and (on_servers or self._norms_differ):
            if self._decide(self._clip, on_servers=on_servers):
                self._clip = None
                return None
            lowlevel.job(self._kv).note_clipping(waited=False)
        return result

    def is_decided(self) -> bool:
        """Whether `needs_all` would return at once."""
        return self._clip is None or self._clip.check is None or self._clip.check.is_completed()

    def needs_all(self) -> bool:
        """Whether no mean may be used until all have arrived."""
        clip = self._clip
        if clip is not None and clip.check is not None:
            lowlevel.job(self._kv).note_clipping(waited=self._decide(clip, on_servers=False))
        return clip is not None and clip.factor is None

    def apply(self, gradients: Mapping[Slot, Tensor | None]) -> None:
        """Scale these in place. They are means, or else local gradients for the optimizer on the servers."""
        if not self._to_scale:
            return
        due = self._to_scale.intersection(gradients)
        present = {slot: one for slot in due if (one := gradients[slot]) is not None}
        self._to_scale -= due
        clip = self._clip
        self._multiply(list(present.values()), 1.0 if clip is None or clip.factor is None else clip.factor)
        if clip is None or (clip.result is None and self._place.shards == 1):
            return
        if clip.true_norm is None:
            self._note_norms(clip, present)
        if self._to_scale:
            return
        if self._place.shards > 1:
            true_norm = self._send_norm(clip)
            if clip.factor is not None:
                self._unclipped += [clip] * (clip.result is not None)
                return
            assert clip.result is not None
            norm = clip.result.new_full((), *true_norm.wait())
        else:
            norm = _own_norm(clip)
        _fill(clip, norm)
        if clip.factor is None:
            clip_by(list(present.values()), clip.max_norm, norm)
        elif clip.max_norm < math.inf:
            clip.true_norm = HostCopy([norm])
            self._unclipped.append(clip)

    def norm_sender(self) -> Callable[[Callable[[], Mapping[Slot, Tensor | None]]], None] | None:
        """If other shards need this round's norm: what sends it, given the means that are not applied yet.

        Another worker may read the norm while this one waits for that worker, and so applies nothing.
        """
        if (clip := self._clip) is None or self._place.shards == 1:
            return None

        def send(unapplied: Callable[[], Mapping[Slot, Tensor | None]]) -> None:
            if clip.true_norm is None:
                present = {slot: one for slot, one in unapplied().items() if one is not None}
                self._note_norms(clip, present)
                self._multiply([clip.norms[slot] for slot in present if slot in clip.norms], 1.0)
                self._send_norm(clip)

        return send

    def raise_if_missed(self) -> None:
        """Compare the true norm of each step that went on unclipped with its limit, once that is known."""
        while self._unclipped and (known := self._unclipped[0].true_norm) and known.is_completed():
            clip, (found,) = self._unclipped.pop(0), known.wait()
            norm = found if isinstance(found, float) else float(to_array(found))
            _fill(clip, norm)
            if not norm + EPSILON > clip.max_norm:
                continue
            if not self._kv.elastic:
                raise RuntimeError(
                    f"a step that should have been clipped was not: its norm is {norm:g}, but its estimate "
                    f"was well under {clip.max_norm:g}. Please report this. torch's clip_grad_norm_ uses no "
                    "estimate."
                )
            logger.warning(
                "a step with a norm of %g was not clipped to %g, as happens if a worker is lost between "
                "sending its norm and its gradient",
                norm,
                clip.max_norm,
            )

    def _multiply(self, tensors: list[Tensor], factor: float) -> None:
        """By `factor`, and by what unscales them."""
        if self._unscale is not None:
            multiply_by(tensors, self._unscale * factor)
        elif tensors and factor != 1:
            internals.multiply_each_(tensors, factor)

    def _note_norms(self, clip: _Clip, means: Mapping[Slot, Tensor]) -> None:
        if self._place.repeated:
            means = {slot: mean for slot, mean in means.items() if self.counts(slot)}
        clip.norms.update(zip(means, norms_of(list(means.values()), clip.norm_type), strict=True))

    def _send_norm(self, clip: _Clip) -> NormOfShards:
        if not isinstance(clip.true_norm, NormOfShards):
            clip.true_norm = NormOfShards(
                self._kv, self._place, self._background, _own_norm(clip), clip.norm_type
            )
        return clip.true_norm

    def _decide(self, clip: _Clip, *, on_servers: bool) -> bool:
        """Read the check, and return whether the true norm is needed."""
        assert clip.check is not None
        early, clip.check = clip.check.wait(), None
        bound, estimate = early.bound, early.estimate
        if clip.norm_type == 2 and not (clip.approximate or on_servers) and math.isfinite(bound):
            self._want(sketch=2 * bound > clip.max_norm)
        ruled_out = min(bound, estimate) * _MARGIN + EPSILON < clip.max_norm
        # The servers return weights, so there the estimate is the only norm that a worker gets.
        if math.isfinite(estimate) and (clip.approximate or (on_servers and ruled_out)):
            clip.factor = min(1.0, clip.max_norm / (estimate + EPSILON))
            _fill(clip, estimate)
        elif on_servers or not ruled_out or self._gradient_store.gradient_compression:
            clip.factor = None
        return clip.factor is None

    def _want(self, **measures: bool | float) -> None:
        self._wanted = (self._wanted or Measures())._replace(**measures)  # type: ignore[arg-type]

    def _check(
        self, untouched: bool, fits: Callable[[Measures], bool], with_sketch: bool
    ) -> NormCheck | None:
        """None, on all workers, if none of them has measured this round."""
        local, own = self._measured, None
        # The replica check knows only of the workers that have this shard.
        asks = self._place.shards > 1 or local is not None
        if not (asks or (self._replica_check and self._replica_check.anyone_measures())):
            return None
        if untouched and local is not None and local.complete and fits(local.measures):
            own = self._summary = self._summary or functools.cache(local.summary)
        norm_type = (self._wanted or Measures()).norm_type
        check = NormCheck(self._kv, self._place, sketch_width(self._model_values()), norm_type, self._unscale)
        check.start(self._background, own, with_sketch)
        return check

    def _model_values(self) -> int:
        return self._place.shards * self._place.values_max or sum(slot.layout.values for slot in self.slots)

    def _await_norm(self, clip: _Clip) -> None:
        self._finish(False)
        if clip.result is not None:
            self._finish(True)
        if clip.result is not None and isinstance(clip.true_norm, NormOfShards):
            _fill(clip, *clip.true_norm.wait())


def _own_norm(clip: _Clip) -> Tensor:
    in_order = [clip.norms[slot] for slot in sorted(clip.norms, key=lambda one: one.layout.position)]
    return total_norm(in_order, clip.norm_type)


def _fill(clip: _Clip, norm: Tensor | float) -> None:
    result, clip.result = clip.result, None
    if result is None:
        return
    lazy.unguard(result)
    with lazy.in_default_modes():
        result.copy_(norm) if isinstance(norm, Tensor) else result.fill_(norm)


class _NormGuard(lazy.Watcher):
    """Makes a read of a norm wait until that is known."""

    def __init__(self, wait: Callable[[], None]) -> None:
        self.before_value_read = self.finish_pending = wait  # type: ignore[method-assign]
