"""What a server keeps for a coordinator that is started again: its books, and what it has yet to act on."""

from kvserver.wire.control import Control
from kvserver.wire.replicas import Booked, Books, Line, Rejoin


class Bookkeeping:
    def __init__(self) -> None:
        self.can_rejoin = False
        self._serial = 0
        self._lines: dict[bytes, bytes] = {}
        self._standing: dict[object, Control] = {}

    def take(self, books: Books) -> Booked:
        if books.whole:
            self.can_rejoin, self._lines = True, {}
        for name, value in books.lines:
            if value:
                self._lines[name] = value
            else:
                self._lines.pop(name, None)
        self._serial = books.serial
        return Booked(books.serial)

    def note_sent(self, message: Control) -> None:
        if self.can_rejoin:
            self._standing[type(message), message] = message

    def rejoin(self, *, is_serving: bool) -> list[Control]:
        books = Books(self._serial, tuple(Line(*line) for line in self._lines.items()), whole=True)
        return [Rejoin(1 + len(self._standing), is_serving), books, *self._standing.values()]
