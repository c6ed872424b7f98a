import contextlib
import secrets

import psutil
import pytest

from tests.connection.rendezvous.watch import TAG, processes


@pytest.fixture(autouse=True)
def _tagged(monkeypatch):
    """Mark the processes that a test starts, and end those that a failing one leaves."""
    tag = secrets.token_hex()
    monkeypatch.setenv(TAG, tag)
    yield
    for process in processes(tag):
        with contextlib.suppress(psutil.Error):
            process.kill()
