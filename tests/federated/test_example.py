import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "federated_digits.py"


@pytest.mark.slow
def test_the_sites_learn_all_digits_together():
    """No trainer holds more than three of the ten digits, and no site more than five."""
    job = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, timeout=200, check=False)
    assert job.returncode == 0, job.stderr
    assert "Traceback" not in job.stderr
    accuracies = re.findall(r" 1437 samples  held-out accuracy +([\d.]+)%", job.stdout)
    assert len(accuracies) == 30
    assert float(accuracies[-1]) >= 90
