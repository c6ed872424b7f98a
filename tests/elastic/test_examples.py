"""The examples in an elastic job, as users start them."""

import re
import signal
import sys
from pathlib import Path

import pytest

from tests.jobs import Job, finish

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("example", ["digits_elastic.py", pytest.param("digits.py", marks=pytest.mark.slow)])
def test_sigterm_ends_one_worker_and_a_newcomer_takes_its_place(example, site):
    with Job(2, workers_min=2) as job:

        def start(rank):
            env = {**job.servers.env(rank), "OMP_NUM_THREADS": "1"}
            return site.start(sys.executable, EXAMPLES / example, "--epochs=8", env=env)

        first, second = start(0), start(1)
        while b"epoch" not in (line := first.stdout.readline()):
            assert line, finish(first).stderr
        first.send_signal(signal.SIGTERM)
        assert finish(first).returncode == 0
        newcomer, survivor = finish(start(0)), finish(second)

    assert (newcomer.returncode, survivor.returncode) == (0, 0), newcomer.stderr + survivor.stderr
    assert "1 more to join" in survivor.stderr
    assert float(re.findall(r"epoch  8/8.*accuracy +([\d.]+)%", survivor.stdout)[0]) > 90
