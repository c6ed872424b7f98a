"""Validates the argument of `set_gradient_compression`, and converts it to and from its form in a `Rule`."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

from kvserver.errors import Mismatch
from kvserver.wire.codecs import TOP_CODINGS, Coding

_CODINGS = {
    "none": Coding.RAW,
    "2bit": Coding.THRESHOLD,
    "1bit": Coding.SIGN,
    "fp16": Coding.FP16,
    "bf16": Coding.BF16,
}
# The types whose setting chooses among several codings.
_FAMILIES = {"qbit": {2: Coding.LEVELS_2, 4: Coding.LEVELS_4, 8: Coding.LEVELS_8}, "topk": TOP_CODINGS}
_OPTIONS = {"2bit": "threshold", "qbit": "bits", "topk": "k"}
_DEFAULTS = {"k": 256}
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

    @property
    def is_sparse(self) -> bool:
        return self.coding in TOP_CODINGS.values()

    @property
    def is_coarse(self) -> bool:
        """Whether a push may leave a large share of its values in the residual."""
        return self.is_sparse or self.coding in (Coding.SIGN, Coding.THRESHOLD, Coding.LEVELS_2)

    def for_results(self) -> "Compression":
        """Workers choose different values to keep, so a round's result keeps twice as many."""
        if not self.is_sparse:
            return self
        return Compression(Coding(min(self.coding + 1, max(TOP_CODINGS.values()))))

    def as_dict(self) -> dict[str, Any] | None:
        if self.coding is Coding.RAW:
            return None
        if self.coding is Coding.THRESHOLD:
            return {"type": "2bit", "threshold": self.threshold}
        for kind, family in _FAMILIES.items():
            for number, coding in family.items():
                if coding is self.coding:
                    return {"type": kind, _OPTIONS[kind]: number}
        return {"type": next(name for name in _CODINGS if _CODINGS[name] is self.coding)}


EXACT = Compression()


def checked_compression(given: Any) -> Compression:
    if given is None:
        return EXACT
    if not isinstance(given, Mapping):
        raise Mismatch(f'a compression is a dict such as {{"type": "1bit"}}, or None, not {given!r:.80}')
    kind, known = given.get("type"), [*_CODINGS, *_FAMILIES]
    if not isinstance(kind, str) or kind not in known:
        raise Mismatch(f"the compression type must be one of {', '.join(map(repr, known))}, not {kind!r:.80}")
    for name in given:
        if name != "type" and (kind not in _OPTIONS or name != _OPTIONS[kind]):
            own = f"only {_OPTIONS[kind]!r}" if kind in _OPTIONS else "none"
            raise Mismatch(f"compression {kind!r} has no setting {name!r:.80}. It has {own}.")
    if family := _FAMILIES.get(kind):
        number = given.get(option := _OPTIONS[kind], _DEFAULTS.get(option))
        if not isinstance(number, numbers.Integral) or int(number) not in family:
            *others, last = map(str, family)
            raise Mismatch(
                f"compression {kind!r} needs {option!r} of {', '.join(others)} or {last}, not {number!r:.80}"
            )
        return Compression(family[int(number)])
    if kind != "2bit":
        return Compression(_CODINGS[kind])
    threshold: Any = given.get("threshold", _THRESHOLD_DEFAULT)
    is_number = isinstance(threshold, numbers.Real) and not isinstance(threshold, bool)
    if not (is_number and _THRESHOLD_MIN <= threshold <= _THRESHOLD_MAX):
        raise Mismatch(
            f"threshold must be a positive number from {_THRESHOLD_MIN} to {_THRESHOLD_MAX}, "
            f"not {threshold!r:.80}"
        )
    return Compression(Coding.THRESHOLD, float(threshold))
