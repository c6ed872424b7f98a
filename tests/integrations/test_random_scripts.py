"""Seeded random scripts give under each framework what they give with its DDP. `make scripts` runs more."""

import gc
import importlib
import os
import warnings

import pytest
import torch

from kvstore.training.exchange.pace import Pace
from tests.integrations.setting import FRAMEWORKS, as_under_torchrun
from tests.training.habits import any_patience

SEEDS = int(os.environ.get("SCRIPT_SEEDS", "15"))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_script_gives_ddps_numbers(kv, seed):
    stories, framework = importlib.import_module("tests.integrations.stories"), FRAMEWORKS[seed % 3]
    if not gc.get_freeze_count():
        gc.freeze()  # Or each collection would walk all that the frameworks have imported.
    with as_under_torchrun() as folder, warnings.catch_warnings(), pytest.MonkeyPatch.context() as patch:
        warnings.simplefilter("ignore")
        patch.setattr(Pace, "wait_limit_s", any_patience(seed, kv.rank) if seed % 4 == 3 else lambda *_: 0)
        try:
            played = []
            for store, name in ((None, "ddp"), (kv, "ours")):
                played.append(story := stories.Story(seed, store, folder / name))
                getattr(stories, f"with_{framework}")(story)
            torch.testing.assert_close(story.seen, played[0].seen, rtol=1e-3, atol=2e-5, equal_nan=True)
        except Exception as error:
            raise AssertionError(f"{framework}, {name}: {story.log}") from error
