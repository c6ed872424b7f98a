from tests.shared_jobs import kv, pytest_pyfunc_call  # noqa: F401
