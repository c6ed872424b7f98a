"""An elastic job for the simulator, whose sums show who has contributed to them, and how often."""

import random
from collections import defaultdict
from unittest import mock

import numpy as np

from kvserver.core.control.job.job import JobState
from kvserver.core.worker.operations import Call, Operation
from kvserver.errors import JobEnded, KVStoreError, Timeout, WorkerLost
from kvserver.wire.data import Op
from kvserver.wire.keys import Intent, Spec
from tests.core.scripts import submit
from tests.core.simulator import Simulator

SIZES = (1, 200, 4097, 20_000, 30_000)
WORKERS_MAX = 5
_FAULTS = ("kill", "cut short", "freeze", "leave", "join", "join", "join")
_STEP_SHIFT = 32
_SECOND_BITS = int("10" * 16, 2)


class Churn:
    """Each worker pushes a digit of its own, in base 4, and the step's number above the digits.

    As in training, a step's pushes are still under way at its boundary.
    """

    def __init__(self, seed, simulate=Simulator):
        self._seed = seed
        choose = random.Random(seed)
        self._sizes = choose.choices(SIZES, k=choose.randint(1, 3))
        self._steps = choose.randint(2, 4)
        founders = choose.randint(1, 4)
        self.simulator = simulator = simulate(
            seed,
            choose.choices(["a", "server host 0"], k=founders),
            servers=choose.randint(1, 2),
            deterministic=choose.random() < 0.25,
            elastic=(
                choose.choice([1, 1, 1, min(2, founders)]),
                choose.choice([founders, WORKERS_MAX, WORKERS_MAX]),
            ),
        )
        self._seen = defaultdict(dict)
        """By what was asked and when: what each worker got."""
        self._struck = set()
        self._leaving = set()
        self._last_places = set()
        """Of the workers that were active before the last one was removed."""
        span = 40 * self._steps * (founders + 1)
        for _ in range(choose.randint(1, 6)):
            at, fault = choose.randint(1, span), choose.choice(_FAULTS)
            simulator.at(at, lambda fault=fault: self._strike(fault, choose))

    def run(self, is_excused=lambda error: False):
        def remove(job, member, error=None, real=JobState.remove):
            if job.failure is None:
                self._last_places = {job.workers[number].hello.rank for number in job.workers.active}
            real(job, member, error)

        with mock.patch.object(JobState, "remove", remove):
            outcomes = self.simulator.run(self._script)
        for place, outcome in enumerate(outcomes):
            if isinstance(outcome, KVStoreError) and place not in self._struck:
                excused = (
                    isinstance(outcome, JobEnded | Timeout) or "full" in str(outcome) or is_excused(outcome)
                )
                assert excused or (isinstance(outcome, WorkerLost) and self._last_was_lost()), (
                    f"a survivor failed: {outcome!r}"
                )
        for question, answers in self._seen.items():
            first, *others = answers.values()
            assert all(np.array_equal(first, other) for other in others), f"survivors disagree on {question}"
        return outcomes

    def _last_was_lost(self):
        return len(self._last_places) == 1 and self._last_places <= self._struck

    def _strike(self, fault, choose):
        simulator = self.simulator
        place = choose.randrange(len(simulator.workers))
        name = f"worker {place}"
        if fault == "join":
            simulator.join(choose.choice(["b", "server host 0"]))
        elif fault == "leave":
            self._leaving.add(simulator.workers[place])
        elif fault == "cut short" and not simulator.is_pushing(name):
            simulator.at(simulator.steps + 1, lambda: self._strike(fault, choose))
        elif place not in self._struck:
            self._struck.add(place)
            if fault != "freeze":
                simulator.kill(name)
            else:
                simulator.frozen.add(name)
                simulator.at(simulator.steps + choose.randint(1, 400), lambda: simulator.frozen.discard(name))

    def _script(self, worker):
        """Returns the step at which it ended."""
        me = worker.start.rank
        choose = random.Random(f"{self._seed}/{me}")
        specs = [Spec(name, "int64", (size,)) for name, size in enumerate([*self._sizes, 5000])]
        yield worker.declare((), Intent.INIT, specs, {s.name: np.full(s.shape, me) for s in specs})
        step = (yield from self._boundary(worker, None)) if worker.start.late else 0
        pending = []
        while step is not None and step < self._steps and worker not in self._leaving:
            *keys, copied = (worker.keys[()][spec.name] for spec in specs)
            yield from self._check(worker, pending)
            for key in choose.sample(keys, len(keys)):
                values = np.full(key.size, (1 << 2 * me) + ((step + 1) << _STEP_SHIFT))
                call = submit(worker, Operation(key, choose.randint(-1, 1), Op.SUM, 1, values, values))
                pending.append((call, step, values, worker.roster.members))
                if choose.random() < 0.5:
                    yield None
            values = np.full(copied.size, me)
            if step:
                yield submit(worker, Operation(copied, 0, Op.BROADCAST, 1, values, values))
            else:
                yield submit(worker, Operation(copied, 0, target=values))
            assert values.max() <= me, "a value from a higher rank has won"
            self._seen["copy", step][me] = values
            step = yield from self._boundary(worker, step + 1, pending)
        yield from self._check(worker, pending)
        return step

    def _boundary(self, worker, step, pending=()):
        """Returns the next step, which is all the state that a newcomer needs. None if nobody has it."""
        yield worker.step()
        me, roster = worker.start.rank, worker.roster
        assert roster.members[roster.rank] == me
        if roster.has_newcomers:
            yield from (call for call, *_ in pending)
            yield worker.resume()
        call = Call(())
        worker.gather(call, "step", payload=b"" if step is None else bytes([step]))
        yield call
        steps = {payload[0] for payload in call.answer if payload}
        assert len(steps) <= 1, "the workers are at different steps"
        step = min(steps, default=None)
        self._seen["roster", step, roster.generation][me] = roster.members
        return step

    def _check(self, worker, pending):
        me = worker.start.rank
        while pending:
            call, step, values, members = pending.pop()
            yield call
            (operation,) = call.operations
            counts = []
            for total in np.unique(values).tolist():
                digits = total % (1 << _STEP_SHIFT)
                assert not digits & _SECOND_BITS, "a contribution counts twice"
                assert digits >> 2 * me & 1, "a survivor's contribution is lost"
                assert not digits & ~sum(1 << 2 * one for one in members), "a stranger has contributed"
                assert total >> _STEP_SHIFT == digits.bit_count() * (step + 1), "rounds are mixed"
                counts.append(digits.bit_count())
            assert operation.total_weight == min(counts), "the weight is wrong"
            self._seen[operation.key.spec.name, step][me] = values
