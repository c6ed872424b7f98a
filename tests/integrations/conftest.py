"""A test that takes `kv` runs on both workers of one job, and only they import the frameworks."""

from tests.training.conftest import kv, pytest_pyfunc_call, shared_jobs  # noqa: F401
