"""Chooses which end to give up when two members cannot reach each other, and both reach the coordinator."""

from kvserver.core.control.membership import AnyMember, Membership


class CutLinks:
    """All members of two hosts report their loss of each other, and the same host must lose each time."""

    def __init__(self, members: Membership) -> None:
        self._members = members
        self._losers: dict[frozenset[str], str] = {}

    def ends(self, reporter: AnyMember, shard: AnyMember) -> list[AnyMember]:
        """Both, with the one to give up first."""
        own, other = reporter.hello.host, shard.hello.host
        # Of two hosts that are alike the server's loses, since a job misses a server less than a worker.
        loser = self._losers.setdefault(frozenset((own, other)), max(other, own, key=self._suspicion))
        return [reporter, shard] if loser == own else [shard, reporter]

    def _suspicion(self, host: str) -> int:
        if any(one.hello.coordinates and one.hello.host == host for one in self._members.servers):
            return -1
        return sum(host in pair for pair in self._losers)
