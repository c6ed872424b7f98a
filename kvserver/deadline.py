"""One timeout shared by all the waits of one call, such as `kvstore.create`."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from kvserver.errors import Timeout
from kvserver.limits import START_LOG_S, WAIT_LOG_S

logger = logging.getLogger("kvstore")

T = TypeVar("T")

# Pauses grow, so that a small job starts at once and a large one does not flood its launcher's store.
_PAUSE_S_MIN = 0.005
_PAUSE_S_MAX = 0.2
_LAST_TRY_S = 0.1


class Deadline:
    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self.began_s = time.monotonic()
        self.error: BaseException | None = None
        """Any thread may set it, to end the waits."""
        self._log_s = START_LOG_S

    @property
    def left_s(self) -> float:
        """The time left. It is never zero, because some callees take zero to mean no timeout."""
        return max(round(self.timeout_s - self._spent_s, 2), _LAST_TRY_S)

    @property
    def has_passed(self) -> bool:
        return self._spent_s >= self.timeout_s

    def check(self) -> None:
        if self.error is not None:
            raise self.error

    def poll(
        self, attempt: Callable[[], T | None], what: Callable[[], str], advice: Callable[[], str] = str
    ) -> T:
        """Return the first result of `attempt` that is not None. `what` describes the wait, for messages."""
        pause_s = _PAUSE_S_MIN
        while (result := attempt()) is None:
            self.check()
            if self.has_passed:
                raise Timeout(
                    f"timed out after {self.timeout_s:g} s, waiting for {what()}. {advice()}".rstrip()
                )
            if self._spent_s >= self._log_s:
                self._log_s = self._spent_s + WAIT_LOG_S
                logger.warning(
                    "%s", f"waiting for {what()}, for up to {self.timeout_s:g} s. {advice()}".rstrip()
                )
            time.sleep(pause_s)
            pause_s = min(pause_s * 1.2, _PAUSE_S_MAX)
        return result

    @property
    def _spent_s(self) -> float:
        return time.monotonic() - self.began_s
