"""Counts the ids that have no row yet, in bounded memory: a count-min sketch.

Each bucket of ids has counters of its own, so the counts do not depend on the number of servers. They can be
too high, never too low, until a bucket has become crowded and its counters are halved.
"""

import numpy as np

from kvserver.wire.dtypes import Array
from kvserver.wire.tables import BUCKET_COUNTERS, buckets_of, mixed

_SHIFTS = np.array([[0], [16], [32]], np.uint64)
# At this many counters in use, 3% of new ids find all three of theirs taken.
_IN_USE_MAX = BUCKET_COUNTERS * 3 // 10


class Admission:
    def __init__(self, first_bucket: int, buckets: int) -> None:
        self.counters = np.zeros((buckets, BUCKET_COUNTERS), np.uint8)
        self._first_bucket = first_bucket
        self._in_use = np.zeros(buckets, np.int64)

    def admits(self, ids: Array, counts: Array, min_count: int) -> Array:
        """Count distinct ids, and return for each whether it has reached `min_count`."""
        counters, buckets = self.counters.ravel(), buckets_of(ids) - self._first_bucket
        places = buckets * BUCKET_COUNTERS + (mixed(ids) >> _SHIFTS).view(np.int64) % BUCKET_COUNTERS
        before = counters[places]
        totals = before.min(axis=0) + counts
        waits = totals < min_count
        np.maximum.at(
            counters, places[:, waits].ravel(), np.tile(totals[waits].astype(np.uint8), len(_SHIFTS))
        )
        taken = np.unique(places[(before == 0) & waits & (totals > 0)])
        self._in_use += np.bincount(taken // BUCKET_COUNTERS, minlength=len(self._in_use))
        while (crowded := np.flatnonzero(self._in_use > _IN_USE_MAX)).size:
            self.restore(crowded + self._first_bucket, self.counters[crowded] >> 1)
        admitted: Array = ~waits
        return admitted

    def restore(self, buckets: Array, counters: Array) -> None:
        self.counters[buckets - self._first_bucket] = counters
        self._in_use[buckets - self._first_bucket] = np.count_nonzero(counters, axis=1)
