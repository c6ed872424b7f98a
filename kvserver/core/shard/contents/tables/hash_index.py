"""Finds the slots of 64-bit ids, a whole batch at a time.

It is a hash table with linear probing that holds only slot numbers: the ids are in an array of the caller's.
Each pass of a loop moves all ids that are still looking one place on, so Python runs for each pass, and not
for each id.
"""

import numpy as np

from kvserver.wire.dtypes import Array
from kvserver.wire.tables import mixed

ABSENT = -1
_REMOVED = -2
_PLACES_MIN = 1024
# It is rebuilt when half of its places are taken or removed, with 2.5 to 5 for each id.
_PLACES_PER_ID = 2.5


class HashIndex:
    def __init__(self, room: int = 0) -> None:
        """An empty index, with room for that many ids and some more."""
        self._places = np.full(self.size_bytes(room) // 4, ABSENT, np.int32)
        self._mask = self._places.size - 1
        self.room = self._places.size // 2
        """How many more ids may be added. Removing one frees no room."""

    @staticmethod
    def size_bytes(room: int) -> int:
        return 4 * max(_PLACES_MIN, 1 << int(room * _PLACES_PER_ID).bit_length())

    def find(self, ids: Array, id_of_slot: Array) -> Array:
        """Each id's slot, or `ABSENT`."""
        return self._places.take(self._locate(ids, id_of_slot)).astype(np.intp)

    def add(self, ids: Array, slots: Array) -> None:
        """The ids must be distinct, and absent."""
        self.room -= ids.size
        places = self._first_places(ids)
        while slots.size:
            is_free = self._places.take(places) == ABSENT
            self._places[places[is_free]] = slots[is_free]
            # Of several ids that took one place, one has kept it.
            unplaced = self._places.take(places) != slots
            places, slots = places[unplaced] + 1 & self._mask, slots[unplaced]

    def remove(self, ids: Array, id_of_slot: Array) -> None:
        """The ids must be present."""
        self._places[self._locate(ids, id_of_slot)] = _REMOVED

    def _first_places(self, ids: Array) -> Array:
        # The low bits: the high ones have chosen the server.
        return mixed(ids).view(np.int64) & self._mask

    def _locate(self, ids: Array, id_of_slot: Array) -> Array:
        """For each id, its place or the empty one that ends its search."""
        places = tried = self._first_places(ids)
        looking = np.arange(ids.size)
        while True:
            slots = self._places.take(tried)
            is_other = (id_of_slot.take(slots, mode="clip") != ids) | (slots == _REMOVED)
            (goes_on,) = (is_other & (slots != ABSENT)).nonzero()
            if not goes_on.size:
                return places
            looking, ids = looking[goes_on], ids[goes_on]
            places[looking] = tried = tried[goes_on] + 1 & self._mask
