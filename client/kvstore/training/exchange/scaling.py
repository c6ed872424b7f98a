"""Clips and unscales each mean gradient as it arrives, so that neither has to wait for all of them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from kvstore.store import KVStore
from kvstore.training import lazy
from kvstore.training.exchange.norm_check import NormCheck
from kvstore.training.exchange.norm_sketch import LocalNorms, Measures, Summary, sketch_width
from kvstore.training.exchange.parameter_slot import Slot

# Clipping is ruled out if the norm is this far below the limit. It is 50 standard deviations of the estimate,
# and also covers torch's own rounding, which reaches several percent for a large tensor on the CPU.
_MARGIN = 1.1
_EPSILON = 1e-6  # torch adds this to the norm.


@dataclass(eq=False)
class _Clip:
    max_norm: float
    norm_type: float
    approximate: bool
    check: NormCheck | None  # None once it has been read.
    result: Tensor | None  # What the script was given. None once it has been filled.
    factor: float | None = 1.0  # None: it depends on the true norm.
    norms: dict[Slot, Tensor] = field(default_factory=dict)


class GradientScaling:
    """Measures a round's gradients as they leave, and holds the factors that its means still lack."""

    def __init__(self, kv: KVStore, finish: Callable[[bool], None]) -> None:
        """`finish` is called when a norm is read. It completes the transfers: all, or those that are back."""
        self.enabled = False
        """Whether `backward()` returns before the means are there. Otherwise there is nothing to gain."""
        self.in_use = False
        self.slots: Collection[Slot] = ()
        """Those of the last round."""
        self._kv = kv
        self._finish = finish
        self._rounds = 0
        self._wanted: Measures | None = None
        self._local: LocalNorms | None = None
        self._measured: LocalNorms | None = None
        self._summary: Summary | None = None
        self._unscale = 1.0
        self._clip: _Clip | None = None
        self._owed: set[Slot] = set()
        self._unclipped_norm: Tensor | None = None

    @property
    def expected(self) -> bool:
        """Whether the script may clip or unscale this round. In the first, we cannot know yet."""
        return self.in_use or (self.enabled and self._rounds == 1)

    @property
    def clips(self) -> bool:
        return self._clip is not None

    def begin_round(self, slots: Collection[Slot]) -> None:
        self._rounds += 1
        self.slots, self._local, self._summary = slots, None, None
        self._unscale, self._clip, self._owed = 1.0, None, set()
        first = self.enabled and self._rounds == 1
        if measures := Measures(sketch=True, overflow=True) if first else self._wanted:
            ordered = sorted(slots, key=lambda slot: slot.layout.position)
            self._local = LocalNorms({slot: slot.layout.values for slot in ordered}, measures)

    def measure(self, slot: Slot, gradient: Tensor | None) -> None:
        if self._local is not None and gradient is not None:
            with lazy.in_default_modes():
                self._local.add(slot, gradient if gradient.is_sparse else slot.layout.on_wire(gradient))

    def end_measuring(self) -> None:
        self._measured, self._local = self._local, None

    def overflowed(self, untouched: bool) -> bool | None:
        """Whether any worker's gradient overflowed, or None if only the means can tell. All workers call it.

        `untouched` says that the script has not seen or changed a gradient since the backward pass.
        """
        self._want(overflow=True)
        findings = self._check(untouched, lambda measures: measures.overflow, with_sketch=False).wait()
        # A float32 norm is finite only if the values are under 10¹⁹, so their sum is finite too.
        return findings.overflowed if findings.overflowed or math.isfinite(findings.bound) else None

    def unscale(self, factor: float) -> None:
        self._unscale *= factor
        self._owed = set(self.slots)

    def clip(self, max_norm: float, norm_type: float, approximate: bool, untouched: bool) -> Tensor | None:
        """Clip the means when they come, and return their norm. None: the caller must wait and clip them.

        All workers call it, unless there is no limit and the workers get the means.
        """
        on_servers = any(slot.transfer.updated_in is not None for slot in self.slots)
        check = None
        if max_norm < math.inf or on_servers:
            self._want(norm_type=norm_type)
            if norm_type == 2 and (approximate or on_servers):
                self._want(sketch=True)
            check = self._check(untouched, lambda measures: measures.norm_type == norm_type, norm_type == 2)
        if not untouched:
            return None
        with lazy.in_default_modes():
            parameters = [slot.parameter for slot in self.slots]
            dtype = functools.reduce(torch.promote_types, {one.dtype.to_real() for one in parameters})
            result = torch.empty((), dtype=dtype, device=parameters[0].device)
        lazy.set_guard(result, lazy.Guard.VALUE_AND_GRADIENT, _NormGuard(self._await_norm))
        self._clip, self._owed = _Clip(max_norm, norm_type, approximate, check, result), set(self.slots)
        if on_servers and self._decide(self._clip, on_servers=True):
            self._clip = None
            return None
        return result

    def is_decided(self) -> bool:
        """Whether `needs_all` would return at once."""
        return self._clip is None or self._clip.check is None or self._clip.check.is_completed()

    def needs_all(self) -> bool:
        """Whether no mean may be used until all have arrived."""
        clip = self._clip
        if clip is not None and clip.check is not None:
            self._kv._session.note_clipping(waited=self._decide(clip, on_servers=False))
        return clip is not None and clip.factor is None

    def apply(self, gradients: Mapping[Slot, Tensor | None]) -> None:
        """Scale these in place. They are means, or else local gradients for the optimizer on the servers."""
        if not self._owed:
            return
        owed = self._owed.intersection(gradients)
        present = {slot: one for slot in owed if (one := gradients[slot]) is not None}
        self._owed -= owed
        clip = self._clip
        factor = self._unscale * (1.0 if clip is None or clip.factor is None else clip.factor)
        for gradient in present.values() if factor != 1 else ():
            gradient.mul_(factor)
        if clip is None or clip.result is None:
            return
        clip.norms.update((slot, norm_of(gradient, clip.norm_type)) for slot, gradient in present.items())
        if not self._owed:
            in_order = [clip.norms[slot] for slot in sorted(clip.norms, key=lambda one: one.layout.position)]
            norm = nn.utils.get_total_norm(in_order, clip.norm_type)
            _fill(clip, norm)
            if clip.factor is None:
                clip_by(list(present.values()), clip.max_norm, norm)
            elif clip.max_norm < math.inf:
                self._unclipped_norm = norm

    def raise_if_missed(self) -> None:
        """Compare the true norm of a step that went on unclipped with its limit, once that norm is known."""
        norm, self._unclipped_norm = self._unclipped_norm, None
        if norm is not None and self._clip is not None and norm.item() + _EPSILON > self._clip.max_norm:
            raise RuntimeError(
                f"a step that should have been clipped was not: its norm is {norm.item():g}, but its "
                f"estimate was well under {self._clip.max_norm:g}. Please report this. torch's "
                "clip_grad_norm_ uses no estimate."
            )

    def _decide(self, clip: _Clip, *, on_servers: bool) -> bool:
        """Read the check, and return whether the true norm is needed."""
        assert clip.check is not None
        findings, clip.check = clip.check.wait(), None
        bound, estimate = findings.bound * self._unscale, findings.estimate * self._unscale
        if clip.norm_type == 2 and not (clip.approximate or on_servers) and math.isfinite(bound):
            self._want(sketch=2 * bound > clip.max_norm)
        ruled_out = min(bound, estimate) * _MARGIN + _EPSILON < clip.max_norm
        # The servers return weights, so there the estimate is the only norm that a worker gets.
        if math.isfinite(estimate) and (clip.approximate or (on_servers and ruled_out)):
            clip.factor = min(1.0, clip.max_norm / (estimate + _EPSILON))
            _fill(clip, estimate)
            if on_servers:
                self._kv._session.note_clipping(waited=False)
        elif on_servers or not ruled_out:
            clip.factor = None
        return clip.factor is None

    def _want(self, **measures: bool | float) -> None:
        self._wanted = (self._wanted or Measures())._replace(**measures)  # type: ignore[arg-type]

    def _check(self, untouched: bool, fits: Callable[[Measures], bool], with_sketch: bool) -> NormCheck:
        local, own = self._measured, None
        if untouched and local is not None and local.complete and fits(local.measures):
            with lazy.in_default_modes():
                own = self._summary = self._summary or local.summary()
        width = sketch_width(sum(slot.layout.values for slot in self.slots))
        return NormCheck(self._kv, own, width, with_sketch=with_sketch)

    def _await_norm(self) -> None:
        self._finish(False)
        if self._clip is not None and self._clip.result is not None:
            self._finish(True)


def norm_of(gradient: Tensor, norm_type: float) -> Tensor:
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    norm: Tensor = torch.linalg.vector_norm(values if values.numel() else values.new_zeros(1), norm_type)
    return norm


def clip_by(gradients: list[Tensor], max_norm: float, norm: Tensor) -> None:
    """As torch does it, so that the numbers are the same."""
    factor = (max_norm / (norm + _EPSILON)).clamp(max=1.0)
    for gradient in gradients:
        gradient.mul_(factor.to(gradient.device))


def _fill(clip: _Clip, norm: Tensor | float) -> None:
    result, clip.result = clip.result, None
    assert result is not None
    lazy.unguard(result)
    with lazy.in_default_modes():
        result.copy_(norm) if isinstance(norm, Tensor) else result.fill_(norm)


class _NormGuard:
    """The `lazy.Watcher` of a norm that is not known yet."""

    def __init__(self, wait: Callable[[], None]) -> None:
        self.before_value_read = self.settle = wait

    def before_gradient_read(self) -> None:
        """A norm has no gradient."""

    def on_gradient_cleared(self, *, to_zeros: bool) -> None:
        """A norm has no gradient."""
