"""The examples, started as their docstrings say."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL_MODEL = ["--width", "32", "--layers", "1", "--context", "16", "--warm-up", "5"]


def launched(script, *arguments):
    launch = [sys.executable, "-m", "kvserver", "launch", "--workers", "2", "--servers", "2", "--"]
    command = [*launch, sys.executable, EXAMPLES / script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)


def figures(job, label):
    assert job.returncode == 0, job.stderr
    return [float(figure) for figure in re.findall(rf"{label} +([\d.]+)", job.stdout)]


@pytest.mark.parametrize("script", ["digits.py", pytest.param("digits_push_pull.py", marks=pytest.mark.slow)])
def test_the_digits_are_learnt(script):
    accuracies = figures(launched(script), "held-out accuracy")
    assert len(accuracies) == 15
    assert accuracies[-1] >= 97


@pytest.mark.slow
def test_the_language_model_learns_from_the_default_text():
    job = launched("language_model.py", *SMALL_MODEL, "--steps", "60", "--log-every", "5")
    losses = figures(job, "held-out loss")
    assert losses[-1] < 3.5 < losses[0]


def test_the_language_model_names_a_file_that_it_cannot_read(tmp_path):
    command = [sys.executable, EXAMPLES / "language_model.py", "--text", tmp_path / "absent.txt"]
    script = subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)
    assert script.returncode == 1
    assert script.stderr.strip() == f"cannot read {tmp_path / 'absent.txt'}: No such file or directory"


@pytest.mark.slow
def test_the_sharded_language_model_learns_and_resumes(tmp_path):
    def losses(steps, folder):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "4"]
        flags = ["--shards", "2", "--layers", "1", "--steps", str(steps), "--checkpoint", tmp_path / folder]
        command = [*torchrun, EXAMPLES / "sharded_language_model.py", *flags]
        return figures(
            subprocess.run(command, capture_output=True, text=True, timeout=75, check=False), "loss"
        )

    in_one_go = losses(20, "whole")
    assert in_one_go[-1] < 3.5
    assert losses(10, "in parts") + losses(20, "in parts") == pytest.approx(in_one_go, abs=0.002)


@pytest.mark.slow
def test_distilgpt2_is_fine_tuned(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    command = [*torchrun, EXAMPLES / "fine_tune.py", "--steps", "10", "--output", tmp_path]
    job = subprocess.run(command, capture_output=True, text=True, timeout=230, check=False)
    assert job.returncode == 0, job.stderr
    before, *_, after = map(float, re.findall(r"'eval_loss': '?([\d.]+)", job.stdout))
    assert after < before - 0.1
    assert (tmp_path / "checkpoint-10/model.safetensors").exists()


@pytest.mark.slow
def test_a_learner_learns_from_actors_that_come_and_go():
    command = [sys.executable, EXAMPLES / "actors.py", "--steps", "300"]
    job = subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)
    assert figures(job, "reward")[-1] > 0.6
    assert figures(job, "actors so far")[-1] > 3
