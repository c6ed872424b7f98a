"""Which shards ought to hold each segment, and how that changes when servers come and go."""

import copy
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple


class Site(NamedTuple):
    """A server. One without shards takes nothing: it has gone, or is leaving."""

    host: str
    shards: Sequence[int]


class Room(NamedTuple):
    costs_bytes: Mapping[int, float]
    """By segment."""
    spare_bytes: dict[int, float]
    """For the servers that have a limit."""
    barred: Collection[tuple[int, int]] = ()
    """Pairs of a segment and a server."""

    def fits(self, segment: int, server: int) -> bool:
        is_small = self.costs_bytes.get(segment, 0) <= self.spare_bytes.get(server, math.inf)
        return is_small and (segment, server) not in self.barred


class Holders:
    def __init__(self, sites: Sequence[Site], replicas: int) -> None:
        self.replicas = replicas
        self.of: dict[int, tuple[int, ...]] = {}
        """By segment, the primary first."""
        self.sizes_bytes = Counter[int]()
        self.server_of: dict[int, int] = {}
        self.primary_bytes, self.copy_bytes, self.shard_bytes = Counter[int](), Counter[int](), Counter[int]()
        self._hashed: set[int] = set()
        self.set_sites(sites)

    def set_sites(self, sites: Sequence[Site]) -> None:
        self.sites = sites
        self.server_of |= {shard: server for server, site in enumerate(sites) for shard in site.shards}

    def copy(self) -> "Holders":
        twin = copy.copy(self)
        for name in ("of", "sizes_bytes", "primary_bytes", "copy_bytes", "shard_bytes", "_hashed"):
            setattr(twin, name, getattr(self, name).copy())
        return twin

    def idlest(self, server: int) -> list[int]:
        return sorted(self.sites[server].shards, key=self.shard_bytes.__getitem__)

    def add(self, segment: int, shard: int, hashed: bool = False) -> None:
        """Its copy goes to the next server on another host, so that each key loads all links evenly."""
        self.of[segment] = (shard,)
        if hashed:
            self._hashed.add(segment)
        if self.replicas > 1 and (others := self._partners(server := self.server_of[shard])):
            neighbours = sum(
                site.host == self.sites[server].host for site in self.sites[:server] if site.shards
            )
            same_host = self.sites[others[0]].host == self.sites[server].host
            self.of[segment] += (self.idlest(others[0 if same_host else neighbours % len(others)])[0],)

    def grow(self, segment: int, size_bytes: int) -> None:
        self.sizes_bytes[segment] += size_bytes
        self._count(segment, size_bytes)

    def remove(self, segment: int) -> None:
        self._count(segment, -self.sizes_bytes.pop(segment, 0))
        self._hashed.discard(segment)
        del self.of[segment]

    def assign(self, segment: int, shards: tuple[int, ...], room: Room | None = None) -> None:
        for sign in (-1, 1):
            self._count(segment, sign * self.sizes_bytes[segment])
            for shard in self.of[segment] if room else ():
                if room and (server := self.server_of[shard]) in room.spare_bytes:
                    room.spare_bytes[server] -= sign * room.costs_bytes.get(segment, 0)
            self.of[segment] = shards

    def repair(self, room: Room) -> list[int]:
        """Take all segments off the servers that take nothing, and add the copies that are lacking.

        Return the segments for which there is no place. They stay where they are.
        """
        homeless, usable = [], {shard for site in self.sites for shard in site.shards}
        for segment, old in self.of.items():
            shards = [shard for shard in old if shard in usable][: self.replicas]
            if len(shards) > 1 and self.server_of[shards[1]] not in self._partners(self.server_of[shards[0]]):
                shards[1:] = self._least_loaded(segment, shards[0], room) or shards[1:]
            while len(shards) < self.replicas and (
                more := self._least_loaded(segment, (*shards, None)[0], room)
            ):
                shards += more
            if not shards:
                homeless.append(segment)
            elif tuple(shards) != old:
                self.assign(segment, tuple(shards), room)
        return homeless

    def even_out(self, shares: Sequence[float], room: Room) -> None:
        """Move whole segments, so that the primaries follow `shares` and the copies are even."""
        usable = [server for server, site in enumerate(self.sites) if site.shards]
        # Nobody knows how large a hashed table is, so those are balanced by themselves.
        for hashed in (False, True):
            segments = [segment for segment in self.of if (segment in self._hashed) == hashed]
            self._level(segments, 0, {server: shares[server] for server in usable}, room)
            copied = [segment for segment in segments if len(self.of[segment]) > 1]
            self._level(copied, 1, dict.fromkeys(usable, 1 / len(usable)), room)

    def _level(self, segments: list[int], place: int, shares: dict[int, float], room: Room) -> None:
        def note(owed: dict[int, float], segment: int) -> None:
            for server, share in shares.items():
                owed[server] += share * self.sizes_bytes[segment]
            owed[self.server_of[self.of[segment][place]]] -= self.sizes_bytes[segment]

        owed = dict.fromkeys(shares, 0.0)
        for segment in segments:
            note(owed, segment)
        # The first pass keeps each run of keys even too, so that a new server gets a part of every large key.
        for in_order in (True, False):
            so_far = dict.fromkeys(shares, 0.0)
            for segment in segments:
                size, source = self.sizes_bytes[segment], self.server_of[self.of[segment][place]]
                for target in sorted(owed, key=owed.__getitem__, reverse=True):
                    if owed[target] - owed[source] <= size * 1.01:
                        break
                    is_due = not in_order or so_far[target] - so_far[source] >= size / 2
                    if is_due and (shards := self._moved(segment, place, target, room)):
                        self.assign(segment, shards, room)
                        owed[source], owed[target] = owed[source] + size, owed[target] - size
                        break
                note(so_far, segment)

    def _moved(self, segment: int, place: int, target: int, room: Room) -> tuple[int, ...] | None:
        shards = list(self.of[segment])
        if len(shards) > 1:
            other = self.server_of[shards[1 - place]]
            if other == target and not place:
                return shards[1], shards[0]
            if target not in self._partners(other):
                return None
        shards[place] = self.idlest(target)[0]
        return tuple(shards) if room.fits(segment, target) else None

    def _least_loaded(self, segment: int, primary: int | None, room: Room) -> list[int]:
        """A shard, or none, for a primary or for that one's copy."""
        servers = range(len(self.sites)) if primary is None else self._partners(self.server_of[primary])
        fitting = [one for one in servers if self.sites[one].shards and room.fits(segment, one)]
        best = min(fitting, key=lambda one: self.primary_bytes[one] + self.copy_bytes[one], default=None)
        return [] if best is None else self.idlest(best)[:1]

    def _partners(self, server: int) -> list[int]:
        """Where the copy of a segment of this server may be, from the next server on."""
        sites = self.sites
        others = [one for one in (*range(server + 1, len(sites)), *range(server)) if sites[one].shards]
        return [one for one in others if sites[one].host != sites[server].host] or others

    def _count(self, segment: int, size_bytes: int) -> None:
        for place, shard in enumerate(self.of[segment]):
            self.shard_bytes[shard] += size_bytes
            (self.copy_bytes if place else self.primary_bytes)[self.server_of[shard]] += size_bytes
