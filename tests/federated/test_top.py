"""The top's optimizers, checkpoints, time limits and refusals, with trainers directly below it."""

import dataclasses
import math
import socket
import time

import pytest
import torch
from torch import nn

import kvstore
from kvstore.cli import main
from kvstore.federated import MiddleAggregator, TopAggregator, Trainer
from kvstore.federated.local_model import LocalModel
from kvstore.federated.top_optimizer import ServerOptimizer
from kvstore.store import default_store
from tests.federated.roles import (
    ANY_PORT,
    Point,
    SteeredTop,
    await_wait,
    start_middle,
    start_top,
    start_trainer,
)
from tests.jobs import eventually


@pytest.mark.parametrize(
    ("choice", "values"),
    [
        (None, [2, 3, 3.5]),
        ({"type": "block_momentum", "momentum": 0.5, "nesterov": False}, [2, 4, 5]),
        ({"type": "block_momentum", "momentum": 0.5}, [3, 5.25, 5.4375]),
        ({"type": "block_momentum", "momentum": 0.75, "lr": 0.5}, [1.75, 4.046875, 5.7490234375]),
        ({"type": "sgd", "lr": 1, "momentum": 0.5, "nesterov": True}, [3, 4.25, 4.4375]),
        (torch.optim.SGD(Point().parameters(), lr=0.5), [1, 1.75, 2.3125]),
    ],
)
def test_the_optimizer_gets_the_averaged_change(choice, values):
    point = Point()
    with kvstore.create("local") as kv:
        shared = LocalModel.of(point).shared_in(kv)
        shared.init()
        ServerOptimizer(choice).start(shared)
        for value in values:
            point.w.data += (4 - point.w.data) / 2
            shared.pushpull()
            assert point.value == pytest.approx(value)


def test_a_torch_optimizer_is_read_anew_for_each_round():
    sgd = torch.optim.SGD(Point().parameters(), lr=1.0)
    optimizer = ServerOptimizer(sgd)
    torch.optim.lr_scheduler.LambdaLR(sgd, lambda _: 0.25)
    name, settings = optimizer.read()
    assert (name, settings["lr"]) == ("sgd", 0.25)


class Tally:
    def __init__(self):
        self.rounds = []

    def state_dict(self):
        return {"rounds": self.rounds}

    def load_state_dict(self, state):
        self.rounds = state["rounds"]


def test_a_killed_top_resumes_with_its_momentum_and_the_timer_stops_everyone(site, tmp_path):
    class Timed(SteeredTop):
        def run(self):
            self.tally = Tally()
            self.register_state("tally", self.tally)
            super().run()

        def update(self):
            super().update()
            self.tally.rounds.append(self.round)

        def evaluate(self, round):
            assert self.tally.rounds == list(range(1, round + 1))
            super().evaluate(round)
            if round == 4:
                self.timer.load_state_dict({"elapsed": 3600})

    port, optimizer = str(site.reserve()[1]), {"type": "block_momentum", "momentum": 0.5}
    options = {"kind": Timed, "optimizer": optimizer, "checkpoint": tmp_path, "stop_time_hours": 1}
    trainers = [start_trainer(site, port, target, None, steered=True) for target in (2, 6)]

    def train(round, count):
        for trainer in trainers:
            assert trainer.hear() == round
            trainer.say(count)
        return top.hear()

    top = start_top(site, 2, port, **options)
    assert train(1, 1) == (1, 2, 3)
    top.say()
    assert train(2, 0) == (2, 0, 3), "momentum must not move the model in a round without samples"
    top.say()
    assert train(3, 1) == (3, 2, 5.25)
    top.kill()
    top = start_top(site, 2, port, **options)
    assert train(4, 1) == (4, 2, 5.4375)
    top.say()
    assert top.result()["w"] == 5.4375
    assert [one.result() for one in trainers] == [{1: 0, 2: 3, 3: 3, 4: 5.25, "last": 5.4375}] * 2

    with kvstore.create("local") as kv:
        kv.register_state("model", point := Point())
        assert kv.load_checkpoint(tmp_path) == {"round": 4}
    assert point.value == 5.4375


class Gated(SteeredTop):
    def gather(self):
        """The time of a round begins only when the test says so."""
        self.line.ask("gathering")
        super().gather()


def test_late_wrong_and_broken_trainers_harm_nobody(site):
    def open_round(*trainers):
        for trainer in trainers:
            await_wait(top.address, trainer.pid, "step")
        top.say()

    def close_round(*punctual):
        assert top.hear() == "gathering"
        for trainer in punctual:
            await_wait(top.address, trainer.pid, "barrier")
        return top.ask()

    top = start_top(site, 2, kind=Gated, round_timeout=0.1, compression={"type": "fp16"})
    quick = start_trainer(site, top.address, 8 + 2**-10, 1)
    slow = start_trainer(site, top.address, 24, None, steered=True)

    # The late update is dropped whole, and its trainer is back with the newest model. Half precision shows.
    assert slow.hear() == 1
    assert close_round(quick) == (1, 1, 4)
    slow.say(1)
    open_round(quick, slow)
    assert slow.hear() == 2
    slow.say(1)
    assert close_round(quick, slow) == (2, 2, pytest.approx(10, abs=0.01))

    stranger = start_trainer(site, top.address, 0, 1, token="another")
    assert isinstance(stranger.worker.outcome(), kvstore.AuthError)
    other = start_trainer(site, top.address, 0, 1, size=2)
    diverged = start_trainer(site, top.address, math.inf, 1)
    careless = start_trainer(site, top.address, 0, None)
    open_round(quick, slow, other, diverged, careless)
    assert slow.hear() == 3
    wrong_model, wrong_count = other.worker.outcome(), careless.worker.outcome()
    assert isinstance(wrong_model, kvstore.Mismatch)
    assert "'w' is a float32 parameter of shape (1,) in the top" in str(wrong_model)
    assert "but a float32 parameter of shape (2,) here" in str(wrong_model)
    assert "'train_and_count': the sample count that train() returns must be a number" in str(wrong_count)
    assert close_round(quick, diverged) == (3, 1, pytest.approx(9, abs=0.01))

    # The stop also reaches a trainer that is still busy with a round that has closed.
    top.say("stop")
    top.result()
    slow.say(1)
    assert list(slow.result()) == [1, 2, 3, "last"]


def test_a_trainer_that_times_out_does_not_end_the_tier(site):
    class Impatient(Trainer):
        def train(self):
            self._above._kv._engine.waits.timeout_s = 0.1
            return 1

    top = start_top(site, 1, kind=Gated)
    trainer = site.spawn(lambda: Impatient(Point(), top.address).run())
    assert isinstance(trainer.outcome(), kvstore.Timeout)
    assert (top.hear(), top.ask()) == ("gathering", (1, 0, 0))


def test_the_stop_reaches_a_site_that_is_late_for_the_last_round(site):
    top = start_top(site, 1, kind=Gated, rounds=1, round_timeout=0.1)
    middle = start_middle(site, top.address)
    trainer = start_trainer(site, middle.address, 0, None, steered=True)
    assert (trainer.hear(), top.hear(), top.ask()) == (1, "gathering", (1, 0, 0))
    top.say()
    top.result()
    trainer.say(0)
    assert (middle.result(), list(trainer.result())) == (None, [1, "last"])


def test_a_job_that_lacks_a_site_and_all_trainers_takes_its_time_and_ends(site):
    began_s = time.monotonic()
    top = start_top(site, 2, kind=TopAggregator, rounds=2, join_timeout=0)
    middle = start_middle(site, top.address, join_timeout=0.8)
    assert (top.result()["w"], middle.result()) == (0, None)
    assert time.monotonic() - began_s > 2 * 0.8


def test_waits_for_roles_that_never_come_end(site):
    class Impatient(TopAggregator):
        def wait_for_sites(self):
            self._access = dataclasses.replace(self._access, timeout_s=0.1)
            super().wait_for_sites()

    nobody = str(site.reserve()[1])
    top, trainer = start_top(site, 1, kind=Impatient), start_trainer(site, nobody, 0, 1, timeout=0.1)
    for role, complaint in ((top, f"a site at {top.address}"), (trainer, f"answered at {nobody}")):
        assert isinstance(error := role.worker.outcome(), kvstore.Timeout)
        assert complaint in str(error)


def test_a_trainer_gives_up_on_an_aggregator_that_does_not_come_back(site):
    def gone():
        with socket.socket() as probe:
            return probe.connect_ex(address)

    address = site.reserve()[1]
    top = start_top(site, 1, str(address))
    trainer = start_trainer(site, top.address, 0, None, steered=True, rejoin_timeout=0.1)
    trainer.hear()
    top.kill()
    eventually(gone, "the server ends with its aggregator")
    trainer.say(1)
    assert isinstance(error := trainer.worker.outcome(), kvstore.Timeout)
    assert "did not come back" in str(error)


def test_a_role_leaves_the_store_of_its_process_alone(site):
    def body():
        class Counting(Trainer):
            def train(self):
                return default_store().pull("mine").item()

        with kvstore.create() as kv:
            kv.init("mine", torch.tensor(5))
            Counting(Point(), top.address).run()

    top = start_top(site, 1)
    trainer = site.spawn(body)
    assert top.hear() == (1, 5, 0)
    top.say("stop")
    assert trainer.outcome() is None


def test_a_trainer_that_replaces_a_parameter_is_told_that_it_would_not_be_sent():
    trainer = Trainer(Point(), ANY_PORT)
    trainer.model.load_state_dict(Point().state_dict(), assign=True)
    with pytest.raises(kvstore.Mismatch, match="'w' has been replaced"):
        trainer.upload()


def test_the_chains_read_as_the_docs_have_them():
    roles = (
        Trainer(Point(), ANY_PORT),
        MiddleAggregator(ANY_PORT, ANY_PORT),
        TopAggregator(Point(), ANY_PORT, 1),
    )
    assert [" ".join(str(role.compose()).split()) for role in roles] == [
        "loop: fetch train_and_count upload",
        "loop: fetch wait_for_trainers (may continue) distribute gather upload finish",
        "load wait_for_sites loop: open_round gather (may continue) update save evaluate finish",
    ]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"model": Point}, "must be a torch.nn.Module, not a type"),
        ({"model": nn.ReLU()}, "has no parameters"),
        ({"model": nn.LazyLinear(2)}, "'weight' has no shape yet"),
        ({"bind": "here:there"}, "is not an address"),
        ({"sites": 0}, "sites must be from 1"),
        ({"rounds": 1.5}, "rounds must be a whole number"),
        ({"optimizer": "lion"}, "lion"),
        ({"optimizer": {"lr": 1}}, 'needs a "type"'),
        ({"optimizer": {"type": "adam", "rate": 1}}, "rate"),
        ({"optimizer": "block_momentum"}, 'needs a "momentum"'),
        ({"optimizer": {"type": "block_momentum", "momentum": 1}}, "below 1, not 1"),
        ({"optimizer": {"type": "block_momentum", "beta": 0.5}}, "no setting 'beta'"),
        ({"compression": {"type": "zip"}}, "zip"),
        ({"round_timeout": 3600}, r"must be less than timeout \(1800 s\)"),
        ({"join_timeout": -1}, "join_timeout must be a number"),
        ({"stop_time_hours": -1}, "stop_time_hours must be a number"),
        ({"data_port": 70000}, "from 0 to 65,535"),
        ({"token": b"secret"}, "a token is a str"),
    ],
)
def test_bad_arguments_are_refused_before_anything_starts(arguments, complaint):
    with pytest.raises(kvstore.Mismatch, match=complaint):
        TopAggregator(**{"model": Point(), "bind": ANY_PORT, "sites": 1, **arguments})


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("", "required: --upstream"),
        ("--upstream a:b", "is not an address"),
        ("--upstream localhost:1 --join-timeout -1", "join_timeout must be a number"),
        ("--upstream localhost:1 --trainers 0", "1 or more"),
        ("--upstream localhost:1 --compression {", "expected a type or JSON"),
        ("--upstream localhost:1 --compression zip", "zip"),
    ],
)
def test_the_command_explains_bad_flags(flags, complaint, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["aggregate", *flags.split()])
    assert complaint in capsys.readouterr().err
