"""Checks, on scratch parameters, that this torch lets us see each kind of read and of alias.

The lazy step relies on more than torch promises. Where any of it does not hold, `backward()` waits for the
means, as it does under DDP, and all memory counts as shared.
"""

import concurrent.futures
import copy
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.functional import linear
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from kvserver import environment
from kvstore.torch_internals import internals
from kvstore.training.lazy import aliases
from kvstore.training.lazy.modes import in_default_modes
from kvstore.training.lazy.optimizer_state import guard_state
from kvstore.training.lazy.parameters import Guard, Watcher, set_gradient, set_guard, unguard

logger = logging.getLogger("kvstore.training")

# Each reads a parameter of one value, in another of the ways that lead to its memory.
_READS: dict[str, Callable[[Any], Any]] = {
    "an operator": lambda p: 1 * p,
    "a function": lambda p: linear(torch.ones(1, 1), p),
    "a function of a list": lambda p: torch.cat([p]),
    "a method": lambda p: p.tolist()[0][0],
    "another tensor's method": lambda p: torch.empty(1, 1).copy_(p),
    "a property": lambda p: p.data,
    "state_dict()": lambda p: p.detach(),
    "a copy": copy.deepcopy,
    "a constructor": lambda p: torch.asarray(p, requires_grad=False, copy=True),
    "C++": lambda p: from_dlpack(to_dlpack(p)),
    ".grad": lambda p: p.grad,
}
_ALIASES: dict[str, Callable[[Any], object]] = {
    "a kept view": lambda p: p.detach(),
    "a reference from C++": lambda p: p * torch.ones(1, requires_grad=True),
}
# Whether the rest of the backward pass may read the memory of `p.grad`.
_GRADIENTS: list[tuple[Callable[[Tensor, Tensor], Tensor], bool]] = [
    (lambda x, p: x[0] * p, False),
    (lambda x, p: linear(x[0], p), False),
    (lambda x, p: x + p[None], True),
]


def is_safe() -> bool:
    """Whether updates may be put off. If not, this says why, once, and stops trusting reference counts."""
    safe = environment.switch("KV_LAZY") is not False and _passes()
    aliases.trust_counts(safe)
    return safe


@functools.cache
def _passes() -> bool:
    faults = [f"lacks {name}" for name in internals.missing_for_lazy_step()]
    if not faults:
        aliases.trust_counts(True)
        # A new thread has none of the script's modes, such as `no_grad` or a default device.
        with concurrent.futures.ThreadPoolExecutor(1, "kvstore-check") as thread:
            try:
                faults = thread.submit(lambda: [*_unseen_reads(), *_miscounted_aliases()]).result()
            except Exception as error:
                faults = [f"raises {error!r} where a parameter is guarded"]
    if faults:
        logger.warning(
            "torch %s %s. So each step waits for all gradients, as under DDP: the numbers are right, but the "
            "exchange does not overlap the next forward pass. A newer kvserver may support this torch.",
            torch.__version__,
            ", and ".join(faults),
        )
    return not faults


class _PendingUpdate(Watcher):
    """Makes a parameter and its gradient 1 at the first read that it hears of."""

    def __init__(self, parameter: Tensor) -> None:
        self._parameter = parameter
        self.before_value_read = self.before_gradient_read = self.finish_pending = self._update  # type: ignore[method-assign]
        set_guard(parameter, Guard.VALUE_AND_GRADIENT, self)

    def _update(self) -> None:
        with in_default_modes():
            self._parameter.data.fill_(1)
            set_gradient(self._parameter, torch.ones(1, 1))
        unguard(self._parameter)


def _unseen_reads() -> Iterator[str]:
    for kind, read in _READS.items():
        _PendingUpdate(parameter := nn.Parameter(torch.zeros(1, 1), requires_grad=False))
        if (value := read(parameter)) is None or value != 1:
            yield f"hides a read of a parameter by {kind}"
    optimizer, reads = torch.optim.SGD([parameter]), []
    guard_state(optimizer, lambda: reads.append(True))
    optimizer.state_dict()
    if not reads:
        yield "hides a read of an optimizer's state"


def _miscounted_aliases() -> Iterator[str]:
    parameter = nn.Parameter(torch.ones(2, 2))
    accumulator = get_gradient_edge(parameter).node
    for kind, make in _ALIASES.items():
        if not _tells_apart(
            lambda: aliases.parameter_has_alias(parameter), functools.partial(make, parameter)
        ):
            yield f"miscounts {kind} of a parameter"

    def gradient_has_alias() -> bool:
        gradient = parameter.grad
        return gradient is not None and aliases.gradient_has_alias(gradient)

    needed: list[bool] = []

    def note_need(_: object, incoming: Any) -> None:
        gradient = parameter.grad
        needed.append(gradient is None or aliases.backward_still_needs(gradient, *incoming))

    accumulator.register_hook(note_need)
    for use, _ in _GRADIENTS:
        parameter.grad = None
        use(torch.ones(1, 2, 2, requires_grad=True).exp(), parameter).square().sum().backward()
    parameter.grad = torch.ones(2, 2)
    if needed != [expected for _, expected in _GRADIENTS] or not _tells_apart(
        gradient_has_alias, lambda: parameter.grad
    ):
        yield "miscounts the users of a gradient"

    optimizer = torch.optim.SGD([parameter])
    optimizer.state[parameter]["moment"] = torch.ones(1)

    def state_has_alias() -> bool:
        return aliases.whole_state_has_alias(optimizer) or aliases.state_has_alias(optimizer.state, parameter)

    ways: list[Callable[[], object]] = [
        lambda: optimizer.state,
        lambda: optimizer.state[parameter],
        lambda: optimizer.state[parameter]["moment"],
        lambda: optimizer.state[parameter]["moment"].detach(),
    ]
    if not all(_tells_apart(state_has_alias, way) for way in ways):
        yield "miscounts the users of an optimizer's state"


def _tells_apart(has_alias: Callable[[], bool], make_alias: Callable[[], object]) -> bool:
    without, _alias = has_alias(), make_alias()
    return has_alias() and not without
