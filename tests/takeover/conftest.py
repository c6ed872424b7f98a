"""A test that takes `kv` runs on both workers of one job. They are this folder's own, since a patch stays."""

import pytest

from tests.training.conftest import SHARED_MEMORY, SharedJob, pytest_pyfunc_call  # noqa: F401


@pytest.fixture(scope="package")
def kv():
    with SharedJob(SHARED_MEMORY) as job:
        yield job
