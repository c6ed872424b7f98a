"""What the core tells those who time it. It has no clock, so each of them brings their own."""

from typing import Protocol

from kvserver.core.operations import Operation
from kvserver.core.requests import Request
from kvserver.wire.data import Open, Push


class TransferObserver(Protocol):
    def submitted(self, operations: list[Operation]) -> None: ...

    def sent(self, request: Request) -> None:
        """Some of it is about to leave."""

    def delivered(self, request: Request) -> None:
        """The server has all of its push."""

    def answered(self, request: Request) -> None:
        """Some of its outcome has been stored."""


class ShardObserver(Protocol):
    def working(self) -> None:
        """The shard turns to the pushes that have come in."""

    def added(self, sender: int, push: Push, segment: Open) -> None:
        """It has dealt with the next of them."""
