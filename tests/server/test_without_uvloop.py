"""Where uvloop is missing, asyncio's own loop does its work."""

import json
import os
import sys

WORKER = """
import json, sys
import numpy as np
import kvstore

with kvstore.create() as kv:
    total = kv.pushpull("w", np.full(1_000_000, kv.rank + 1, np.float32))
    reports = kv.all_gather_object([float(total.min()), float(total.max()), "uvloop" in sys.modules])
    if kv.is_main:
        print(json.dumps(reports))
"""


def test_a_job_runs_without_uvloop(site, tmp_path):
    # It hides the real one from the launcher, the servers and the workers, and counts who asked.
    refusals = tmp_path / "refusals"
    (tmp_path / "uvloop.py").write_text(
        f"with open({str(refusals)!r}, 'a') as file:\n    file.write('x')\nraise ImportError('no uvloop')\n"
    )
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])}

    job = site.run("launch", "--workers", 2, "--servers", 2, "--", sys.executable, "-c", WORKER, env=env)

    assert job.returncode == 0, job.stderr
    assert json.loads(job.stdout) == [[3, 3, False]] * 2
    assert len(refusals.read_text()) >= 4
