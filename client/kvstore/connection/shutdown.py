"""Leaves a job cleanly. Transfers in progress are finished first, so that no push is lost."""

import logging
import time

from kvserver.core.worker.operations import Call
from kvserver.errors import Timeout
from kvstore.connection.engine import Engine

logger = logging.getLogger("kvstore")

_POLL_S = 0.01


def close(engine: Engine, stalled_s: float | None = None) -> None:
    """Leave the job. With `stalled_s`, wait only for pushes, and give up after that long without progress."""
    if engine.closed or engine.forked:
        return
    try:
        if engine.worker.error is None:
            _finish_calls(engine, stalled_s)
            engine.run(lambda worker: worker.leave())
        elif not engine.error_reported and engine.worker.calls:
            # The job failed with calls outstanding, and the script has not seen the error yet.
            engine.worker.check()
    except BaseException as error:
        engine.abort(error)
        raise
    finally:
        engine.shut_down()


def _finish_calls(engine: Engine, stalled_s: float | None) -> None:
    began_s = time.monotonic()
    with engine.core() as worker:
        calls = [call for call in worker.calls if not call.private]
    for call in calls:
        if stalled_s is not None:
            _deliver(engine, call, stalled_s)
        elif call.push_only:
            engine.block(call, False, began_s)
        else:
            engine.wait(call, began_s=began_s)
    worker.check()
    if dropped := [call for call in calls if call.dropped]:
        logger.warning(
            "rank %d: %d pushes were never delivered: %s", worker.rank, len(dropped), dropped[0].error
        )


def _deliver(engine: Engine, call: Call, stalled_s: float) -> None:
    worker, moved, moved_s = engine.worker, -1, 0.0
    while call.undelivered and not call.dropped and worker.error is None:
        if moved != (moved := sum(link.activity for link in worker.transfers.all_links())):
            moved_s = time.monotonic()
        elif time.monotonic() - moved_s > stalled_s:
            raise Timeout(f"the script has ended, and its push for {call} made no progress")
        time.sleep(_POLL_S)
