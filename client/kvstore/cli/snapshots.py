"""`python -m kvstore.cli.snapshots ADDRESS DIRECTORY`, which `kvserver serve --data-dir` runs."""

import signal
import sys

from kvserver.errors import KVStoreError
from kvserver.observe.logs import log_to_stderr
from kvstore.store import serve_snapshots

if __name__ == "__main__":
    # A service manager signals every process. This one has the last snapshot to write, and then ends.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    log_to_stderr("kvserver serve")
    try:
        serve_snapshots(*sys.argv[1:])
    except KVStoreError:
        sys.exit(1)  # The server reports it.
