"""A test that takes `kv` runs on both workers of one job with two servers."""

import kvstore.distributed  # noqa: F401  Before the fork, so that a new job need not load it again.
from tests.training.conftest import kv, pytest_pyfunc_call, shared_jobs  # noqa: F401
