"""The examples in an elastic job, as users start them."""

import re
import signal
import sys
from pathlib import Path

import pytest

from tests.jobs import Job, finish

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.slow
@pytest.mark.parametrize("example", ["digits_elastic.py", "digits.py"])
def test_sigterm_ends_one_worker_and_a_newcomer_takes_its_place(example, site):
    with Job(2, workers_min=2) as job:

        def start(rank):
            env = {**job.servers.env(rank), "OMP_NUM_THREADS": "1"}
            return site.start(sys.executable, EXAMPLES / example, "--epochs=100000", env=env)

        def end_after_an_epoch(main):
            """Only the main worker prints epochs."""
            while not (epoch := re.match(rb"epoch +(\d+)/", line := main.stdout.readline())):
                assert line, finish(main).stderr
            main.send_signal(signal.SIGTERM)
            assert finish(main).returncode == 0
            return int(epoch[1])

        first, second = start(0), start(1)
        before = end_after_an_epoch(first)
        start(0)
        # The job is now below its minimum, so it can finish another epoch only with the newcomer.
        assert end_after_an_epoch(second) > before
