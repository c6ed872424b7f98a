"""A test that takes `kv` runs on the four workers of one job, as two replicas of two shards."""

import pytest

from tests.training.conftest import SHARED_MEMORY, SharedJob


@pytest.fixture(scope="package")
def shared_jobs():
    with SharedJob(SHARED_MEMORY, workers=4) as job:
        yield {SHARED_MEMORY: job}
