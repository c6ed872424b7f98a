"""Notices the tensors that the script has replaced by `load_state_dict` since a learner's last step."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from kvstore.training.digests import digests
from kvstore.training.load_hooks import call_around_loads


class Load(NamedTuple):
    digest: int
    """A hash of the new values."""
    with_state: bool
    """Whether the learner's state was loaded too. If not, that state belongs to the old weights."""


class LoadWatch:
    """A load counts only if it leaves other values than the learner expects.

    So weights may be swapped for an evaluation and back, and a model and its learner resume in either order.
    """

    def __init__(self, tensors: Mapping[str, Tensor], model: nn.Module | None) -> None:
        self._tensors = tensors
        self._expected: dict[str, int | None] = {}
        """The digests that the replaced tensors had. None if that is not known."""
        self._with_state = False
        call_around_loads(tensors, model, self._compare, self._remember)

    def take(self, written: Iterable[str] = ()) -> dict[str, Load]:
        """Return and forget the loads so far. The tensors in `written` also count as loaded."""
        expected = self._expected | dict.fromkeys(written)
        with_state, self._expected, self._with_state = self._with_state, {}, False
        found = digests_of(self._tensors, expected)
        return {name: Load(one, with_state) for name, one in found.items() if one != expected[name]}

    def state_dict(self, *, with_weights: bool, has_writes: bool = False) -> dict[str, Any]:
        """Unless the weights are saved too, the state includes their digests, to recognize them by.

        `has_writes`: the next `take` will be told of tensors that have already been written.
        """
        if with_weights:
            return {"expected": dict(self._expected), "with_state": self._with_state}
        expected = {**digests_of(self._tensors, self._tensors), **self._expected}
        return {"expected": expected, "with_state": self._with_state or not (self._expected or has_writes)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._expected = {
            name: digest for name, digest in state.get("expected", {}).items() if name in self._tensors
        }
        self._with_state = state.get("with_state", True)
        self._compare(list(self._expected))

    def _remember(self, names: list[str]) -> None:
        self._expected |= digests_of(self._tensors, [name for name in names if name not in self._expected])

    def _compare(self, names: list[str]) -> None:
        for name, digest in digests_of(self._tensors, names).items():
            if self._expected.setdefault(name, None) == digest:
                del self._expected[name]


def digests_of(tensors: Mapping[str, Tensor], names: Iterable[str]) -> dict[str, int]:
    chosen = {name: tensors[name] for name in names}
    return dict(zip(chosen, digests(list(chosen.values()), 63), strict=True))
