import pytest

from kvserver.core import placement
from kvserver.core.worker import owners
from kvserver.core.worker.host import sums


@pytest.fixture(autouse=True)
def small_pieces(request, monkeypatch):
    """The simulator's keys are small, to be quick, and must still be cut among servers and owners."""
    if request.path.name.startswith("test_simulated"):
        monkeypatch.setattr(placement, "PIECE_BYTES_MIN", 32 * 1024)
        monkeypatch.setattr(placement, "HOST_PIECE_BYTES_MIN", 32 * 1024)
        monkeypatch.setattr(owners, "SHARE_BYTES_MIN", 32 * 1024)
        monkeypatch.setattr(sums, "_RINGS_BYTES", 2 * 1024 * 1024)
