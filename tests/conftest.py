import os
import signal

import pytest
import torch

from tests.jobs import Site

# Workers are forked from this process, and OpenMP's threads would not survive that.
torch.set_num_threads(1)
# Tests start hundreds of processes, and in each NumPy's idle threads would spin for a while.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
# Under `nohup`, the servers that tests start would inherit that SIGHUP is ignored. A handler does as well.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)

_JOB_VARIABLES = (
    "KV_",
    "MASTER_",
    "SLURM_",
    "OMPI_",
    "PMI_",
    "TORCHELASTIC_",
    "RANK",
    "WORLD_SIZE",
    "LOCAL_",
)


@pytest.fixture(autouse=True, scope="session")
def _outside_any_job(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(_JOB_VARIABLES):
                patch.delenv(name)
        # Or the processes that tests count and kill would depend on the machine.
        patch.setenv("KV_SHARDS", "1")
        patch.setenv("KV_STATE_DIR", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture
def site():
    with Site() as site:
        yield site
