"""Seeded random scripts of `habits` give DDP's numbers or an error of ours. `make scripts` runs more."""

import contextlib
import functools
import os
import random
import warnings

import pytest
import torch

from kvstore.training.exchange.pace import Pace
from tests.training import habits, harness
from tests.training.conftest import over_both_transports
from tests.training.harness import Run

SEEDS = int(os.environ.get("SCRIPT_SEEDS", "40"))
SEEDS_PER_TEST = 20
TOO_LATE = "with update_on_kvstore=True the servers update during backward()"


def play(run, seed, log):
    choose = random.Random(seed)
    net = choose.choice(habits.MODELS)()
    # A fused step mixes up values whose layouts differ, and the servers do not.
    make_optimizer = choose.choice(habits.OPTIMIZERS + habits.FUSED * (not run.on_servers))
    script = habits.Script(run, net, *run.wrap(net, make_optimizer(net.parameters())), [])
    model, optimizer, seen = script.model, script.optimizer, []

    # There, DDP's copy of the buffers at a second forward pass spoils the graph of the first.
    forwards_max = 1 if torch.__version__ < (2, 13) and list(net.buffers()) else 2

    perhaps = functools.partial(script.perhaps, choose, log)

    # With the optimizer on the servers, a script clips from its first step or never.
    clips = choose.choice([0, 0, 1, 1 if run.on_servers else 0.5])
    for _ in range(4):
        log.append("STEP")
        choose.choice([optimizer, model]).zero_grad(set_to_none=choose.random() < 0.7)
        for _ in range(choose.choice([0, 0, 0, 1, 2])):
            with model.no_sync():
                run.loss(model).backward()
        loss = sum(run.loss(model) for _ in range(choose.choice([1, 1, 1, forwards_max])))
        seen.append(habits.snapshot(loss))
        run.backward(loss)
        del loss
        perhaps(0.1 if run.on_servers else 0.3, habits.BEFORE_STEP)
        norm = perhaps(clips, habits.CLIPS)
        optimizer.step()
        if choose.random() < 0.3 and not run.on_servers:
            seen.append(habits.snapshot(norm))
        for _ in range(2):
            seen.append(script.between_steps(choose, log))
    return seen, habits.snapshot([dict(model.state_dict()), optimizer.state_dict()["state"].get(0, {})])


@over_both_transports
@pytest.mark.parametrize("first", range(0, SEEDS, SEEDS_PER_TEST))
def test_a_random_script_gives_ddps_numbers_or_our_error(kv, first):
    compared = 0
    for seed in range(first, first + SEEDS_PER_TEST):
        mode = [{}, {}, {"on_servers": True}, {"lazy": False}][seed % 4]
        log = []
        with contextlib.ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            patch.setattr(harness, "HOLD_BACK_S", 0.005)
            if seed % 3 == 0:
                patch.setattr(Pace, "wait_limit_s", habits.any_patience(seed, kv.rank))
            expected = play(Run(on_servers=mode.get("on_servers", False)), seed, [])
            try:
                found = play(Run(kv, **mode), seed, log)
            except RuntimeError as error:
                if not str(error).startswith(TOO_LATE):
                    raise AssertionError(f"seed {seed}, {mode}: {log}") from error
                continue
        torch.testing.assert_close(
            found,
            expected,
            rtol=1e-3,
            atol=2e-5,
            msg=lambda text, story=(seed, mode, log): f"{story}: {text}",
        )
        compared += 1
    assert compared >= SEEDS_PER_TEST * 3 // 4
