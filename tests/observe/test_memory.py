"""The memory figure of a status report."""

import resource

from kvserver.observe.memory import resident_bytes
from tests.jobs import run_job


def test_a_worker_that_can_open_no_file_reports_no_memory_and_goes_on():
    def body(kv):
        kv.barrier()
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        without_files = resident_bytes()
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        kv.barrier()
        return without_files, resident_bytes() > 2**20

    assert run_job(body, workers=1) == [(0, True)]
