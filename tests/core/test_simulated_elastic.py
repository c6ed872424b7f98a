"""Elastic jobs in the simulator, with kills, freezes, joins and leaves at any message."""

import pytest

from kvserver.core.control import announcer
from kvserver.core.shard import shard
from kvserver.core.shard.rounds.rounds import Rounds
from kvserver.core.worker import replies
from kvserver.wire.control import Admit
from tests.core.churn import Churn
from tests.core.test_simulated import SEEDS


@pytest.mark.parametrize("seed", range(max(SEEDS, 300)))
def test_survivors_get_the_same_right_sums_whoever_comes_or_goes(seed):
    Churn(seed).run()


def test_a_seed_replays_exactly():
    first, second = Churn(3), Churn(3)
    assert repr(first.run()) == repr(second.run())
    assert first.simulator.trace == second.simulator.trace


def open_rounds_go_on_waiting_for_the_lost(monkeypatch):
    monkeypatch.setattr(Rounds, "expect", lambda self, all: setattr(self, "_everyone", all))
    return "a survivor failed: Deadlock"


def a_loss_closes_every_open_round(monkeypatch):
    def expect(self, everyone):
        real(self, everyone & -everyone)
        real(self, everyone)

    real = Rounds.expect
    monkeypatch.setattr(Rounds, "expect", expect)
    return "contribution is lost|a survivor failed: ProtocolError|but the last closed round is"


def newcomers_do_not_wait_for_the_servers(monkeypatch):
    def confirming(mail, members, real=announcer._confirming):
        return real([item for item in mail if not isinstance(item[1], Admit)], members)

    monkeypatch.setattr(announcer, "_confirming", confirming)
    return "is not in the job|contribution is lost|a survivor failed: ProtocolError"


def the_last_range_to_arrive_gives_the_weight(monkeypatch):
    def write(request, result, *rest):
        for operation in request.operations:
            operation.total_weight = operation.total_weight if operation.finished else result.weight
        real(request, result, *rest)

    real = replies._write
    monkeypatch.setattr(replies, "_write", write)
    return "the weight is wrong"


def a_term_is_added_again_after_a_loss(monkeypatch):
    def drop(self, sender):
        for segment in self.segments.values():
            for total in {state.total for state in segment.rounds.slices} - {None}:
                total.values = total.values * 2
        real(self, sender)

    real = shard.Shard._drop
    monkeypatch.setattr(shard.Shard, "_drop", drop)
    return "counts twice"


@pytest.mark.parametrize(
    "plant",
    [
        open_rounds_go_on_waiting_for_the_lost,
        a_loss_closes_every_open_round,
        newcomers_do_not_wait_for_the_servers,
        the_last_range_to_arrive_gives_the_weight,
        a_term_is_added_again_after_a_loss,
    ],
)
def test_a_planted_bug_is_caught(plant, monkeypatch):
    with pytest.raises(Exception, match=plant(monkeypatch)):
        list(map(Churn.run, map(Churn, range(300))))


@pytest.mark.parametrize("seed", [441, 662])
def test_replies_that_wait_for_a_frozen_worker_do_not_change(seed):
    Churn(seed).run()
