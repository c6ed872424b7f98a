"""Shortens Python's thread switch interval, so that a busy thread does not starve the background thread.

Each socket call and each copy releases the GIL, and by default a busy thread may then keep it for 5 ms. A
large transfer would wait that long hundreds of times, so the interval is shortened while a store is in use.
"""

import math
import os
import sys
import threading

# Any shorter, and the two threads of a small call interrupt each other.
_SHORT_S = 300e-6


class SwitchInterval:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users: set[object] = set()
        self._usual_s = sys.getswitchinterval()

    def shorten(self, user: object) -> None:
        if user in self._users:
            return
        with self._lock:
            if not self._users:
                self._usual_s = sys.getswitchinterval()
                sys.setswitchinterval(min(self._usual_s, _SHORT_S))
            self._users.add(user)

    def restore(self, user: object) -> None:
        """Restore the interval when its last user is done, unless the script has changed it meanwhile."""
        with self._lock:
            if self._users == {user} and math.isclose(sys.getswitchinterval(), _SHORT_S, rel_tol=0.05):
                sys.setswitchinterval(self._usual_s)
            self._users.discard(user)

    def reset(self) -> None:
        """Restore the interval in a forked child, which has no background threads."""
        self._lock = threading.Lock()
        for user in list(self._users):
            self.restore(user)


switch_interval = SwitchInterval()
os.register_at_fork(after_in_child=switch_interval.reset)
