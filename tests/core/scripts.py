"""Training-like scripts for the simulator, with the sums that they must get."""

import random
from typing import NamedTuple

import numpy as np

from kvserver.core.worker.operations import Call, Operation
from kvserver.wire.data import Op
from kvserver.wire.keys import Intent, Spec

SIZES = (1, 3, 200, 4096, 4097, 9000, 40_000, 150_000)


def init(worker, sizes, dtype="float32", scope=()):
    """Initialise keys 0, 1, ... with minus their index."""
    specs = [Spec(name, dtype, (size,)) for name, size in enumerate(sizes)]
    yield worker.declare(
        scope, Intent.INIT, specs, {name: np.full(size, -name, dtype) for name, size in enumerate(sizes)}
    )
    return [worker.keys[scope][name] for name in range(len(sizes))]


def submit(worker, *operations):
    call = Call((), push_only=all(operation.target is None for operation in operations))
    worker.submit(call, list(operations))
    return call


def barrier(worker, scope=()):
    yield worker.flush()
    call = Call(scope)
    worker.gather(call, "barrier")
    yield call


def pushpull(worker, key, value=1.0, priority=0):
    values = np.full(key.size, value, key.dtype)
    return submit(worker, Operation(key, priority, Op.SUM, source=values, target=values))


class Round(NamedTuple):
    op: Op
    weights: list[int]
    sending: list[bool]


class Workload:
    """Phases in which every worker pushes the same keys as often, but in an order and manner of its own."""

    def __init__(self, seed, workers, sizes=SIZES):
        self.seed = seed
        choose = random.Random(seed)
        self.sizes = choose.choices(sizes, k=choose.randint(1, 7))
        keys = range(len(self.sizes))
        self.phases = [choose.choices(keys, k=choose.randint(1, 8)) for _ in range(choose.randint(1, 4))]
        self.rounds = {
            name: [
                Round(
                    choose.choice([Op.SUM, Op.MEAN]),
                    choose.choices([1, 1, 1, 2, 0], k=workers),
                    choose.choices([True, True, True, False], k=workers),
                )
                for _ in range(sum(phase.count(name) for phase in self.phases))
            ]
            for name in keys
        }

    def value(self, name, number, rank):
        """Distinct for every place, round and rank, and small enough for all sums to be exact."""
        plan = self.rounds[name][number - 1]
        if plan.sending[rank] and plan.weights[rank]:
            return ((np.arange(self.sizes[name]) * 7 + number * 131) % 1009 + 1000 * rank).astype(np.float32)
        return None

    def expected(self, name, number):
        if number == 0:
            return np.full(self.sizes[name], -name, np.float32)
        plan = self.rounds[name][number - 1]
        values = [(weight, self.value(name, number, rank)) for rank, weight in enumerate(plan.weights)]
        terms = [weight * value for weight, value in values if value is not None]
        if not terms and (plan.op is Op.SUM or sum(plan.weights)):
            return np.zeros(self.sizes[name], np.float32)
        if not terms:
            return self.expected(name, number - 1)
        return sum(terms) / np.float32(sum(plan.weights) if plan.op is Op.MEAN else 1)

    def script(self, worker):
        """Returns how many results it checked."""
        choose = random.Random(f"{self.seed}/{worker.rank}")
        keys = yield from init(worker, self.sizes)
        checked = 0
        for phase in self.phases:
            pulls = []
            for name in choose.sample(phase, len(phase)):
                key, priority = keys[name], choose.randint(-2, 2)
                plan, number = self.rounds[name][key.round], key.round + 1
                source = self.value(name, number, worker.rank)
                target = choose.choice([None, source, np.empty(key.size, np.float32)])
                operation = Operation(key, priority, plan.op, plan.weights[worker.rank], source, target)
                pulls.append((submit(worker, operation), target))
                if choose.random() < 0.4:
                    target = np.empty(key.size, np.float32)
                    pulls.append(
                        (submit(worker, Operation(key, choose.randint(-2, 2), target=target)), target)
                    )
                if choose.random() < 0.5:
                    yield None
            if choose.random() < 0.3 * (self.seed % 2):
                worker.inquire(choose.choice(pulls)[0])
            for call, target in pulls:
                if target is not None:
                    yield call
                    (operation,) = call.operations
                    name = operation.key.spec.name
                    assert np.array_equal(target, self.expected(name, operation.round)), f"wrong {operation}"
                    assert operation.total_weight == sum(self.rounds[name][operation.round - 1].weights)
                    checked += 1
            if len(phase) % 2:
                yield from barrier(worker)
        return checked


def each_seed(run, seeds):
    """Yield what `run` returns for each seed. A failure names the call that replays it."""
    for seed in seeds:
        try:
            yield run(seed)
        except Exception as error:
            raise AssertionError(f"{run.__name__}({seed}) has failed") from error
