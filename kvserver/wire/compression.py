"""Validates the argument of `set_gradient_compression`, and converts it to and from its form in a `Rule`."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

from kvserver.errors import Mismatch
from kvserver.wire.codecs import Coding

_CODINGS = {
    "none": Coding.RAW,
    "2bit": Coding.THRESHOLD,
    "1bit": Coding.SIGN,
    "fp16": Coding.FP16,
    "bf16": Coding.BF16,
}
_LEVELS = {2: Coding.LEVELS_2, 4: Coding.LEVELS_4, 8: Coding.LEVELS_8}
_OPTIONS = {"2bit": "threshold", "qbit": "bits"}
_THRESHOLD_DEFAULT = 0.5
# Well within float32, also when multiplied by a round's weight.
_THRESHOLD_MIN, _THRESHOLD_MAX = 1e-20, 1e20


class Compression(NamedTuple):
    coding: Coding = Coding.RAW
    threshold: float = 0.0

    def shrinks(self, dtype: str) -> bool:
        """Whether it applies to dense values of a dtype."""
        if dtype in ("float16", "bfloat16"):
            return self.coding not in (Coding.RAW, Coding.FP16, Coding.BF16)
        return self.coding is not Coding.RAW and dtype in ("float32", "float64")

    def as_dict(self) -> dict[str, Any] | None:
        if self.coding is Coding.RAW:
            return None
        if self.coding is Coding.THRESHOLD:
            return {"type": "2bit", "threshold": self.threshold}
        if self.coding in _LEVELS.values():
            return {"type": "qbit", "bits": next(bits for bits in _LEVELS if _LEVELS[bits] is self.coding)}
        return {"type": next(name for name in _CODINGS if _CODINGS[name] is self.coding)}


EXACT = Compression()


def checked_compression(given: Any) -> Compression:
    if given is None:
        return EXACT
    if not isinstance(given, Mapping):
        raise Mismatch(f'a compression is a dict such as {{"type": "1bit"}}, or None, not {given!r:.80}')
    kind, known = given.get("type"), [*_CODINGS, "qbit"]
    if not isinstance(kind, str) or kind not in known:
        raise Mismatch(f"the compression type must be one of {', '.join(map(repr, known))}, not {kind!r:.80}")
    for name in given:
        if name != "type" and (kind not in _OPTIONS or name != _OPTIONS[kind]):
            own = f"only {_OPTIONS[kind]!r}" if kind in _OPTIONS else "none"
            raise Mismatch(f"compression {kind!r} has no setting {name!r:.80}. It has {own}.")
    if kind == "qbit":
        bits = given.get("bits")
        if not isinstance(bits, numbers.Integral) or int(bits) not in _LEVELS:
            raise Mismatch(f"compression 'qbit' needs 'bits' of 2, 4 or 8, not {bits!r:.80}")
        return Compression(_LEVELS[int(bits)])
    if kind != "2bit":
        return Compression(_CODINGS[kind])
    threshold = given.get("threshold", _THRESHOLD_DEFAULT)
    if (
        isinstance(threshold, bool)
        or not isinstance(threshold, numbers.Real)
        or not threshold <= _THRESHOLD_MAX
        or threshold < _THRESHOLD_MIN
    ):
        raise Mismatch(
            f"threshold must be a positive number from {_THRESHOLD_MIN} to {_THRESHOLD_MAX}, "
            f"not {threshold!r:.80}"
        )
    return Compression(Coding.THRESHOLD, float(threshold))
