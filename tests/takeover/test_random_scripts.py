"""The seeded random scripts, with only torch's and the frameworks' own names. `make scripts` runs more."""

import importlib
import os
import warnings

import pytest
import torch

from kvstore.integrations import adapting
from tests.integrations.setting import FRAMEWORKS, as_under_torchrun
from tests.takeover.harness import TorchRun, patched, unpatched
from tests.training import harness
from tests.training.test_random_scripts import play

SEEDS = int(os.environ.get("SCRIPT_SEEDS", "20"))
SEEDS_PER_TEST = 20


@pytest.mark.parametrize("first", range(0, SEEDS, SEEDS_PER_TEST))
def test_a_random_script_gives_ddps_numbers(kv, first):
    with warnings.catch_warnings(), pytest.MonkeyPatch.context() as patch:
        warnings.simplefilter("ignore")
        patch.setattr(harness, "HOLD_BACK_S", 0.005)
        for seed in range(first, first + SEEDS_PER_TEST):
            with unpatched():
                expected = play(TorchRun(), seed, [])
            try:
                with patched():
                    found = play(TorchRun(kv), seed, log := [])
                torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-5)
            except Exception as error:
                raise AssertionError(f"seed {seed}: {log}") from error


@pytest.mark.parametrize("seed", range(SEEDS * 9 // 20))
def test_a_frameworks_random_script_gives_ddps_numbers(kv, seed):
    stories, framework = importlib.import_module("tests.integrations.stories"), FRAMEWORKS[seed % 3]
    with as_under_torchrun() as folder, warnings.catch_warnings(), pytest.MonkeyPatch.context() as patch:
        warnings.simplefilter("ignore")
        taken, construct = [], adapting.WrapOptions.construct
        patch.setattr(adapting.WrapOptions, "construct", lambda *a, **k: taken.append(construct(*a, **k)))
        played = []
        try:
            for how in (unpatched, patched):
                with how():
                    played.append(story := stories.Story(seed, None, folder / how.__name__))
                    getattr(stories, f"with_{framework}")(story)
                assert bool(taken) == (how is patched)
            torch.testing.assert_close(story.seen, played[0].seen, rtol=1e-3, atol=2e-5, equal_nan=True)
        except Exception as error:
            raise AssertionError(f"{framework}, {how.__name__}: {story.log}") from error
