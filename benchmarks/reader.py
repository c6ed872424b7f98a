"""A client that pulls a training job's keys without pause: `python -m benchmarks.reader [--freeze]`."""

import contextlib
import os
import signal
import sys
import time
from typing import Any, cast

import numpy as np

import kvstore

if __name__ == "__main__":
    with contextlib.suppress(kvstore.JobEnded), kvstore.connect() as client:
        kv = client.scope("model#1")
        while not (keys := [key for key in kv.keys() if str(key).startswith("parameter")]):  # noqa: SIM118
            time.sleep(0.1)
        outs = [np.empty(cast(Any, info.shape), info.dtype) for info in map(kv.info, keys)]
        while True:
            handle = kv.pull(keys, outs, async_op=True)
            if "--freeze" in sys.argv:
                time.sleep(0.1)
                if not handle.is_completed():
                    os.kill(os.getpid(), signal.SIGSTOP)
            with contextlib.suppress(kvstore.UnknownKey):  # Until the first round has closed.
                handle.wait()
