"""Lets a persistent store undo a segment's last round, which a job that fails may leave half closed."""

from kvserver.core.shard.contents.contents import Contents
from kvserver.core.shard.contents.view import View
from kvserver.wire.data import INIT_ROUND
from kvserver.wire.pages import Columns, Page


class Undo:
    def __init__(self, contents: Contents) -> None:
        self.round = INIT_ROUND
        """The newest round that any range has closed."""
        self.inherited: list[Page] = []
        """On a replica that was filled after that round began: the primary's `pages` at that moment."""
        self._contents = contents
        self._before: View | None = None

    def begin(self, round: int) -> None:
        """Call it before a range closes a round."""
        if round > self.round:
            self.close()
            self.round, self._before = round, self._contents.freeze(Columns.VALUES | Columns.OPTIMIZER)

    def pages(self) -> list[Page]:
        """Loading these undoes the round."""
        return [*self._before.undo_pages(), *self.inherited] if self._before else []

    def close(self, back_to: int | None = None) -> None:
        """With `back_to`, undo the round if it is later than that."""
        pages = self.pages() if back_to is not None and self.round > back_to else []
        if self._before:
            self._before.close()
        self._before, self.inherited = None, []
        for page in pages:
            self._contents.load(page)
