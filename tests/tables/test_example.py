"""The recommender, started as its docstring says."""

import pytest

from tests.training.test_examples import figures, launched


@pytest.mark.slow
def test_the_recommender_learns_and_resumes(tmp_path):
    first = launched("recommender.py", "--steps", "100", "--checkpoint", tmp_path)
    losses = figures(first, "held-out loss")
    assert losses[-1] < min(0.6, losses[0])  # Guessing gives 0.69.

    second = launched("recommender.py", "--steps", "101", "--checkpoint", tmp_path)
    assert "after step 100" in second.stdout
    assert abs(figures(second, "held-out loss")[0] - losses[-1]) < 0.02


@pytest.mark.slow
def test_the_recommender_matches_one_process_and_exports_its_tables(tmp_path):
    job = launched("recommender.py", "--steps", "20", "--check", "--export", tmp_path)
    assert figures(job, "largest difference from one process")[0] < 1e-4
    assert len(list(tmp_path.glob("*.safetensors"))) == 26
