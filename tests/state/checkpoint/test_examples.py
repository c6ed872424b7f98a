"""The examples stop, save, and go on by themselves."""

import re
import signal
import sys

import pytest

from tests.jobs import KVSERVER, finish
from tests.training.test_examples import EXAMPLES


def start(site, servers, *arguments):
    launch = [*KVSERVER, "launch", "--workers", 2, "--servers", servers, "--"]
    return site.start(*launch, sys.executable, EXAMPLES / "digits.py", *arguments)


@pytest.mark.slow
def test_the_digits_stop_on_sigterm_and_resume_where_they_were(site, tmp_path):
    first = start(site, 1, "--epochs", 10_000, "--checkpoint", tmp_path)
    while b"epoch  2/" not in (line := first.stdout.readline()):
        assert line, finish(first).stderr
    first.send_signal(signal.SIGTERM)
    stopped = finish(first)
    done = int(re.search(r"stopped by SIGTERM after step (\d+)", stopped.stdout)[1])

    resumed = finish(start(site, 2, "--epochs", 10_000, "--checkpoint", tmp_path, "--stop-time-hr", 1e-9))
    assert resumed.returncode == 0, resumed.stderr
    assert f"resumed from {tmp_path} after step {done}\n" in resumed.stdout
    assert f"stopped by the time limit after step {done} of" in resumed.stdout
    assert "saved" not in resumed.stdout
