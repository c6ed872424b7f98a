"""A program as a chain of named steps, with loops and `continue`.

    with Composer() as composer:
        load, fetch, gather, upload = map(Tasklet, (role.load, role.fetch, role.gather, role.upload))
        gather.set_continue_fn(lambda: role.nobody_came)
        load >> Loop(lambda: role.done)(fetch >> gather >> upload)
    composer.run()

The composer holds the order, so a tasklet or a `Loop` may serve in several composers.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from kvserver.errors import Mismatch

logger = logging.getLogger("kvstore")

Check = Callable[[], object]

_open: ContextVar[tuple[Composer, ...]] = ContextVar("composers", default=())


class _Chainable:
    """An operand of `>>`: a sequence of steps, identified by its first and last."""

    _first: _Step
    _last: _Step

    def __rshift__(self, other: _Chainable) -> _Chainable:
        _composer()._join(self._last, _checked_link(other)._first)
        run = _Chainable()
        run._first, run._last = self._first, other._last
        return run


class Tasklet(_Chainable):
    """One step: a call of `function()`. `name` defaults to the function's name."""

    def __init__(self, function: Callable[[], object], name: str | None = None) -> None:
        self._function = _checked_function("a tasklet", function)
        self.name = name or _name_of(function)
        self._continue_fn: Check | None = None
        self._first = self._last = self
        if composers := _open.get():
            composers[-1]._chains.append([self])

    def set_continue_fn(self, cont_fn: Check) -> Tasklet:
        """Call `cont_fn()` after this tasklet. If it is true, go back to the start of the innermost loop."""
        self._continue_fn = _checked_function("a continue function", cont_fn)
        return self

    def __str__(self) -> str:
        return f"tasklet {self.name!r}"


class Loop:
    """`Loop(check)(a >> b)` repeats the chain, and leaves it after the first step at which `check()` is true.

    The check is skipped when a continue function returns true. A loop within the chain counts as one step.
    """

    def __init__(self, loop_check_fn: Check) -> None:
        self._check = _checked_function("a loop's check", loop_check_fn)

    def __call__(self, body: _Chainable) -> _Chainable:
        return _Repetition(self._check, _composer()._enclose(_checked_link(body)))


@dataclass(eq=False)
class _Repetition(_Chainable):
    check: Check
    steps: list[_Step]

    def __post_init__(self) -> None:
        self._first = self._last = self
        _composer()._chains.append([self])

    def __str__(self) -> str:
        return f"the loop that begins with {self.steps[0]}"


_Step = Tasklet | _Repetition


class Composer:
    """Collects the chain that is built in its `with` statement. `print(composer)` shows it."""

    def __init__(self) -> None:
        self._chains: list[list[_Step]] = []
        """The chains that are not inside a loop. In the end there must be one."""
        self._enclosed: set[_Step] = set()

    def __enter__(self) -> Composer:
        _open.set((*_open.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _open.set(_open.get()[:-1])

    def run(self) -> None:
        """Run the chain. An error keeps its class, and gains the name of the tasklet that raised it."""
        chain = self._chain()
        for step in chain:
            if isinstance(step, Tasklet) and step._continue_fn is not None:
                raise Mismatch(f"{step} has a continue function, but is in no loop")
        for other in self._chains:
            if other is not chain:
                logger.warning("%s is not in the chain, and will not run", other[0])
        for step in chain:
            _run(step)

    def print(self) -> None:
        print(self)

    def __str__(self) -> str:
        return "\n".join(_lines(self._chain())) if self._chains else ""

    def _chain(self) -> list[_Step]:
        linked = [chain for chain in self._chains if len(chain) > 1 or not isinstance(chain[0], Tasklet)]
        chains = linked or self._chains
        if not chains:
            raise Mismatch("this composer has no tasklets. Chain them inside `with Composer() as composer:`.")
        if len(chains) > 1:
            raise Mismatch(
                f"a composer runs one chain, but one begins with {chains[0][0]} and another with "
                f"{chains[1][0]}. Join them with >>."
            )
        return chains[0]

    def _join(self, left: _Step, right: _Step) -> None:
        head, tail = self._chain_of(left), self._chain_of(right)
        if head is tail:
            raise Mismatch(f"{right} is already in this chain. To repeat it, use a Loop or a second Tasklet.")
        if head[-1] is not left:
            raise Mismatch(f"{left} is already followed by {head[head.index(left) + 1]}")
        if tail[0] is not right:
            raise Mismatch(f"{right} already follows {tail[tail.index(right) - 1]}")
        self._chains.remove(tail)
        head += tail

    def _enclose(self, body: _Chainable) -> list[_Step]:
        chain = self._chain_of(body._first)
        if (chain[0], chain[-1]) != (body._first, body._last):
            raise Mismatch(f"a loop takes a whole chain, and this one runs from {chain[0]} to {chain[-1]}")
        self._chains.remove(chain)
        self._enclosed.update(chain)
        return chain

    def _chain_of(self, step: _Step) -> list[_Step]:
        if step in self._enclosed:
            raise Mismatch(f"{step} is already inside a loop. Chain the loop itself, or a second Tasklet.")
        for chain in self._chains:
            if step in chain:
                return chain
        self._chains.append([step])
        return self._chains[-1]


def _run(step: _Step) -> bool:
    """Return whether the loop around the step is to start over."""
    if isinstance(step, Tasklet):
        with _errors_from(str(step)):
            step._function()
        with _errors_from(f"the continue function of {step}"):
            return step._continue_fn is not None and bool(step._continue_fn())
    while True:
        for inner in step.steps:
            if _run(inner):
                break
            with _errors_from(f"the loop's check after {inner}"):
                if step.check():
                    return False


@contextlib.contextmanager
def _errors_from(source: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if error.args == (str(error),):
            error.args = (f"in {source}: {error}",)
        else:
            # Its arguments are data, as a `KeyError`'s are. Python 3.11 prints notes under the message.
            vars(error).setdefault("__notes__", []).append(f"in {source}")
        raise


def _lines(steps: list[_Step]) -> Iterator[str]:
    for step in steps:
        if isinstance(step, Tasklet):
            yield step.name + ("" if step._continue_fn is None else " (may continue)")
        else:
            yield "loop:"
            yield from (f"  {line}" for line in _lines(step.steps))


def _composer() -> Composer:
    if not _open.get():
        raise Mismatch("tasklets are chained inside `with Composer() as composer:`")
    return _open.get()[-1]


def _checked_link(link: object) -> _Chainable:
    if isinstance(link, Loop):
        raise Mismatch("a Loop needs its body: write Loop(check)(a >> b)")
    if not isinstance(link, _Chainable):
        raise Mismatch(f"only tasklets and loops can be chained, not {link!r:.80}. Wrap it in a Tasklet.")
    return link


def _checked_function(what: str, function: Check) -> Check:
    if not callable(function):
        raise Mismatch(f"{what} takes a function to call, not {function!r:.80}")
    return function


def _name_of(function: object) -> str:
    function = getattr(function, "func", function)  # That of a `functools.partial`.
    return str(getattr(function, "__name__", type(function).__name__))
