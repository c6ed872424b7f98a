"""Chooses the shards that ought to hold each segment, also when servers come and go."""

import copy
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple


class ServerShards(NamedTuple):
    """A server without shards takes nothing: it has gone, or is leaving."""

    host: str
    shards: Sequence[int]
    share: float
    """The fraction of all bytes that it ought to be the primary of."""


class Capacity(NamedTuple):
    costs_bytes: Mapping[int, float]
    """By segment."""
    spare_bytes: dict[int, float]
    """For the servers that have a limit."""
    barred: Collection[tuple[int, int]] = ()
    """Pairs of a segment and a server."""

    def fits(self, segment: int, server: int) -> bool:
        is_small = self.costs_bytes.get(segment, 0) <= self.spare_bytes.get(server, math.inf)
        return is_small and (segment, server) not in self.barred


class Balancer:
    def __init__(self, replicas: int) -> None:
        self.replicas = replicas
        self.servers: Sequence[ServerShards] = ()
        self.server_of: dict[int, int] = {}
        self.targets: dict[int, tuple[int, ...]] = {}
        """By segment, the shards that ought to hold it, with the primary first."""
        self.sizes_bytes = Counter[int]()
        self.primary_bytes, self.copy_bytes, self.shard_bytes = Counter[int](), Counter[int](), Counter[int]()
        self.hashed: set[int] = set()
        """The segments of hashed tables."""

    def copy(self) -> "Balancer":
        twin = copy.copy(self)
        for name in ("targets", "sizes_bytes", "primary_bytes", "copy_bytes", "shard_bytes", "hashed"):
            setattr(twin, name, getattr(self, name).copy())
        return twin

    def idlest(self, server: int) -> list[int]:
        return sorted(self.servers[server].shards, key=self.shard_bytes.__getitem__)

    def shards_with(self, primary: int) -> tuple[int, ...]:
        """A new segment's replica goes to the next server on another host, which loads all links evenly."""
        if self.replicas == 1 or not (others := self._partners(server := self.server_of[primary])):
            return (primary,)
        host = self.servers[server].host
        neighbours = sum(one.host == host for one in self.servers[:server] if one.shards)
        partner = others[0 if self.servers[others[0]].host == host else neighbours % len(others)]
        return primary, self.idlest(partner)[0]

    def grow(self, segment: int, size_bytes: int) -> None:
        self.sizes_bytes[segment] += size_bytes
        self._count(segment, size_bytes)

    def remove(self, segment: int) -> None:
        self._count(segment, -self.sizes_bytes.pop(segment, 0))
        self.hashed.discard(segment)
        del self.targets[segment]

    def assign(self, segment: int, shards: tuple[int, ...], capacity: Capacity | None = None) -> None:
        for sign in (-1, 1):
            self._count(segment, sign * self.sizes_bytes[segment])
            for shard in self.targets[segment] if capacity else ():
                if capacity and (server := self.server_of[shard]) in capacity.spare_bytes:
                    capacity.spare_bytes[server] -= sign * capacity.costs_bytes.get(segment, 0)
            self.targets[segment] = shards

    def repair(self, capacity: Capacity) -> bool:
        """Take all segments off the servers that take nothing, and add the replicas that are lacking.

        Return False if there is no place for some segment. That stays where it is.
        """
        fits, usable = True, {shard for one in self.servers for shard in one.shards}
        for segment, old in self.targets.items():
            shards = [shard for shard in old if shard in usable][: self.replicas]
            if len(shards) > 1 and self.server_of[shards[1]] not in self._partners(self.server_of[shards[0]]):
                shards[1:] = self._least_loaded(segment, shards[0], capacity) or shards[1:]
            while len(shards) < self.replicas and (
                more := self._least_loaded(segment, (*shards, None)[0], capacity)
            ):
                shards += more
            if not shards:
                fits = False
            elif tuple(shards) != old:
                self.assign(segment, tuple(shards), capacity)
        return fits

    def even_out(self, capacity: Capacity) -> None:
        """Move whole segments, so that the primaries follow the shares and the replicas are even."""
        usable = [server for server, one in enumerate(self.servers) if one.shards]
        # Nobody knows how large a hashed table is, so those are balanced by themselves.
        for hashed in (False, True):
            segments = [segment for segment in self.targets if (segment in self.hashed) == hashed]
            self._level(segments, 0, {server: self.servers[server].share for server in usable}, capacity)
            copied = [segment for segment in segments if len(self.targets[segment]) > 1]
            self._level(copied, 1, dict.fromkeys(usable, 1 / len(usable)), capacity)

    def _level(self, segments: list[int], place: int, shares: dict[int, float], capacity: Capacity) -> None:
        def note(owed: dict[int, float], segment: int) -> None:
            for server, share in shares.items():
                owed[server] += share * self.sizes_bytes[segment]
            owed[self.server_of[self.targets[segment][place]]] -= self.sizes_bytes[segment]

        owed = dict.fromkeys(shares, 0.0)
        for segment in segments:
            note(owed, segment)
        # The first pass keeps each run of keys even too, so that a new server gets a part of every large key.
        for in_order in (True, False):
            so_far = dict.fromkeys(shares, 0.0)
            for segment in segments:
                size, source = self.sizes_bytes[segment], self.server_of[self.targets[segment][place]]
                for target in sorted(owed, key=owed.__getitem__, reverse=True):
                    if owed[target] - owed[source] <= size * 1.01:
                        break
                    is_due = not in_order or so_far[target] - so_far[source] >= size / 2
                    if is_due and (shards := self._moved(segment, place, target, capacity)):
                        self.assign(segment, shards, capacity)
                        owed[source], owed[target] = owed[source] + size, owed[target] - size
                        break
                note(so_far, segment)

    def _moved(self, segment: int, place: int, target: int, capacity: Capacity) -> tuple[int, ...] | None:
        shards = list(self.targets[segment])
        if len(shards) > 1:
            other = self.server_of[shards[1 - place]]
            if other == target and not place:
                return shards[1], shards[0]
            if target not in self._partners(other):
                return None
        shards[place] = self.idlest(target)[0]
        return tuple(shards) if capacity.fits(segment, target) else None

    def _least_loaded(self, segment: int, primary: int | None, capacity: Capacity) -> list[int]:
        """A shard, or none, for a primary or for that one's replica."""
        servers = range(len(self.servers)) if primary is None else self._partners(self.server_of[primary])
        fitting = [one for one in servers if self.servers[one].shards and capacity.fits(segment, one)]
        best = min(fitting, key=lambda one: self.primary_bytes[one] + self.copy_bytes[one], default=None)
        return [] if best is None else self.idlest(best)[:1]

    def _partners(self, server: int) -> list[int]:
        """Where the replica of a segment of this server may be, from the next server on."""
        servers = self.servers
        others = [one for one in (*range(server + 1, len(servers)), *range(server)) if servers[one].shards]
        return [one for one in others if servers[one].host != servers[server].host] or others

    def _count(self, segment: int, size_bytes: int) -> None:
        for place, shard in enumerate(self.targets[segment]):
            self.shard_bytes[shard] += size_bytes
            (self.copy_bytes if place else self.primary_bytes)[self.server_of[shard]] += size_bytes
