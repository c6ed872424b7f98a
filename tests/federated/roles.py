"""Roles in processes of their own, which a test steers, and flat averaging to compare them with."""

import copy

import torch
from torch import nn

from kvserver.observe.status import fetch_status
from kvserver.transport.address import Address
from kvstore.federated import MiddleAggregator, TopAggregator, Trainer
from tests.jobs import FORK, PATIENCE_S, eventually, successes

ANY_PORT = "127.0.0.1:0"
NEVER_S = 1000


class Line:
    """One end of a pipe between a test and a role."""

    def __init__(self, connection):
        self._connection = connection

    def say(self, message=None):
        self._connection.send(message)

    def hear(self):
        assert self._connection.poll(PATIENCE_S / 2), "the other end is silent"
        return self._connection.recv()

    def ask(self, message=None):
        self.say(message)
        return self.hear()


class Remote(Line):
    """Runs `body(line)` in a process."""

    def __init__(self, site, body, **env):
        ours, theirs = FORK.Pipe()
        super().__init__(ours)
        self.worker = site.spawn(lambda: body(Line(theirs)), **env)
        self.pid, self.kill = self.worker.process.pid, self.worker.kill

    def hear(self):
        eventually(lambda: self._connection.poll(0.1) or not self.worker.process.is_alive(), "a role speaks")
        assert self._connection.poll(), f"the role has ended with {self.result()}"
        return self._connection.recv()

    def result(self):
        return successes([self.worker.outcome()])[0]


def await_wait(address, pid, words="", token=""):
    """Return once that process waits in the tier at `address`, in a call with these words in its name."""

    def waits():
        workers = fetch_status(Address.parse(address), token)["workers"]
        return any(
            one["process"].startswith(f"pid {pid} ") and one["waiting_for"] and words in one["waiting_for"]
            for one in workers
        )

    eventually(waits, f"process {pid} waits for {words!r}")


class Point(nn.Module):
    def __init__(self, size=1):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(size))

    @property
    def value(self):
        (value,) = set(self.w.tolist())
        return value


def start_trainer(site, address, target, count, *, steered=False, size=1, **options):
    """Each round takes a `Point` halfway to `target`. Its result has the values that it got, by round.

    A `steered` one says the round once it has trained, and waits to hear its count.
    """

    def body(line):
        seen = {}

        class Walker(Trainer):
            def train(self):
                seen[self.round] = self.model.value
                self.model.w.data += (target - self.model.w.data) / 2
                return line.ask(self.round) if steered else count

        trainer = Walker(Point(size), address, **options)
        trainer.run()
        return {**seen, "last": trainer.model.value}

    return Remote(site, body)


def start_middle(site, upstream, bind=ANY_PORT, kind=MiddleAggregator, **options):
    def body(line):
        middle = kind(upstream, bind, **options)
        line.say(middle.listen())
        middle.run()

    remote = Remote(site, body)
    remote.address = remote.hear()
    return remote


class SteeredTop(TopAggregator):
    """After each round it says `(round, samples, value)`, and waits to hear whether to stop."""

    def evaluate(self, round):
        self.done = self.line.ask((round, self.sample_count, self.model.value))


def start_top(site, sites, bind=ANY_PORT, kind=SteeredTop, model=None, **options):
    """Its result is the last `state_dict`."""

    def body(line):
        top = kind(Point() if model is None else model, bind, sites, **options)
        top.line = line
        line.say(top.listen())
        top.run()
        return top.model.state_dict()

    remote = Remote(site, body)
    remote.address = remote.hear()
    return remote


def walked(value, *trainers):
    """Flat averaging of a `Point`, over trainers given as `(target, count)`."""
    total = sum(count for _, count in trainers)
    return sum(count * (value + target) / 2 for target, count in trainers) / total


def flat_round(model, trainings):
    """Federated averaging as the paper has it. Each of `trainings` trains a model and returns its count."""
    copies = [copy.deepcopy(model) for _ in trainings]
    counts = [train(one) for train, one in zip(trainings, copies, strict=True)]
    for name, tensor in model.state_dict().items():
        values = [one.state_dict()[name] for one in copies]
        if not all(torch.equal(value, tensor) for value in values):
            mean = sum(count * value.double() for count, value in zip(counts, values, strict=True)) / sum(
                counts
            )
            tensor.copy_(mean if tensor.is_floating_point() else mean.round())
