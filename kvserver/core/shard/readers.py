"""A server's open pulls. As each part of a pull's range closes, a reply is queued on the worker's link."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from kvserver.core.link.flow_control import Link, PayloadSplitter, Stream, cut, cut_coded
from kvserver.core.shard.contents.codec_cache import EncodedRange
from kvserver.core.shard.contents.contents import Contents
from kvserver.errors import ProtocolError, UnknownKey
from kvserver.wire.codecs import Coding
from kvserver.wire.control import Fail
from kvserver.wire.data import TABLE_WANTS, Entry, Pull, Rejected, Result, Want
from kvserver.wire.dtypes import Array, to_bytes


class Outcome(NamedTuple):
    round: int
    weight: float
    has_data: bool


class Reader(Stream):
    """A pull without values: it only reports that a round closed. It is in `open` until fully answered."""

    __slots__ = ("_contents", "_link", "_open", "_unanswered", "pull", "sender")

    awaits_acknowledgement = False

    def __init__(
        self, sender: int, pull: Pull, contents: Contents, link: Link, open: dict[int, "Reader"]
    ) -> None:
        self.id, self.priority = pull.id, pull.priority
        self.sender = sender
        self.pull = pull
        self._contents = contents
        self._link = link
        self._unanswered = pull.hi - pull.lo
        self._open = open
        open[pull.id] = self

    def offer(self, lo: int, hi: int, outcome: Outcome, stable: bool = True) -> None:
        """Reply for `lo:hi`, which is ready. Unless `stable`, its values may change before they are sent."""
        self._link.notify(Result(self.id, lo, hi, *outcome, Coding.RAW, None))
        self._answered(hi - lo)

    def reject(self, lo: int, hi: int, kind: str, text: str) -> None:
        self._link.notify(Rejected(self.id, lo, hi, kind, text))
        self._answered(hi - lo)

    def emptied(self) -> None:
        """Nobody needs to know when a reply has arrived."""

    def pending(self) -> bool:
        return False

    def take(self, slice_bytes: int, entries: list[Entry]) -> int:
        return 0

    def _answered(self, count: int) -> None:
        self._unanswered -= count
        if not self._unanswered:
            self._open.pop(self.id, None)


class ValueReader(Reader):
    """Sends the values of each part of its range as soon as that has closed."""

    __slots__ = ("_ready", "_wants_changes")

    def __init__(
        self, sender: int, pull: Pull, contents: Contents, link: Link, open: dict[int, Reader]
    ) -> None:
        super().__init__(sender, pull, contents, link, open)
        self._ready: deque[tuple[int, int, Outcome, Array | EncodedRange]] = deque()
        self._wants_changes = pull.want is Want.CHANGES

    def offer(self, lo: int, hi: int, outcome: Outcome, stable: bool = True) -> None:
        contents, ready = self._contents, self._ready
        forms: Iterable[tuple[int, int, EncodedRange | None]] = ((lo, hi, None),)
        if self._wants_changes and outcome.round == self.pull.round:
            if not outcome.has_data:
                super().offer(lo, hi, outcome)
                return
            forms = contents.forms(lo, hi, changes=True)
        elif contents.has_encoded and not self._wants_changes:
            forms = contents.forms(lo, hi)
        if not ready:
            self._link.enqueue(self)
        for start, end, coded in forms:
            if coded is not None:
                ready.append((start, end, outcome, coded))
                continue
            continues_last = stable and ready and ready[-1][1:3] == (start, outcome)
            if continues_last and type(ready[-1][3]) is not EncodedRange:
                start = ready.pop()[0]
            stored = contents.stored[start:end]
            ready.append((start, end, outcome, stored if stable else stored.copy()))

    def pending(self) -> bool:
        return bool(self._ready)

    def take(self, slice_bytes: int, entries: list[Entry]) -> int:
        lo, end, outcome, values = self._ready.popleft()
        if isinstance(values, EncodedRange):
            hi = cut_coded(lo, end, slice_bytes, values.coding)
            coding, data = values.coding, values.part(lo, hi)
        else:
            hi = cut(lo, end, slice_bytes, values.itemsize)
            coding, data, values = Coding.RAW, to_bytes(values[: hi - lo]), values[hi - lo :]
        if hi < end:
            self._ready.appendleft((hi, end, outcome, values))
        entries.append(Result(self.id, lo, hi, *outcome, coding, data))
        self._answered(hi - lo)
        return len(data)


class PayloadReader(Reader):
    """Sends rows, pages or a patch, once all of its range has closed."""

    __slots__ = ("_outcome", "_payload", "_unready", "ranges", "size_bytes")

    def __init__(
        self, sender: int, pull: Pull, contents: Contents, link: Link, open: dict[int, Reader]
    ) -> None:
        if pull.want in TABLE_WANTS and not contents.spec.key.sparse:
            raise ProtocolError("a pull of rows from a key that is not sparse")
        super().__init__(sender, pull, contents, link, open)
        self.pull = pull._replace(data=bytes(pull.data or b""))
        self._unready = pull.hi - pull.lo
        self._payload: PayloadSplitter | None = None
        self.ranges: list[tuple[int, int]] = []
        """If any are set, a scan covers only these."""
        self.size_bytes = 0

    def offer(self, lo: int, hi: int, outcome: Outcome, stable: bool = True) -> None:
        self._unready -= hi - lo
        if self._unready:
            return
        try:
            data = self._contents.answer(self.sender, self.pull, outcome.has_data, self.ranges)
        except (UnknownKey, MemoryError) as error:
            self.reject(self.pull.lo, self.pull.hi, *Fail.of(error))
            return
        self._outcome, self._payload, self.size_bytes = outcome, PayloadSplitter(self.id, data), len(data)
        self._link.enqueue(self)

    def pending(self) -> bool:
        return self._payload is not None

    def take(self, slice_bytes: int, entries: list[Entry]) -> int:
        assert self._payload is not None
        size, last = self._payload.take(slice_bytes, entries)
        if last is not None:
            pull, outcome, self._payload = self.pull, self._outcome, None
            entries.append(Result(self.id, pull.lo, pull.hi, *outcome, Coding.RAW, last))
            self._answered(pull.hi - pull.lo)
        return size


_CLASSES = {Want.NOTICE: Reader, Want.VALUES: ValueReader, Want.CHANGES: ValueReader}


def reader_class(want: Want) -> type[Reader]:
    return _CLASSES.get(want, PayloadReader)


def reject_freed(link: Link, pull: Pull) -> None:
    link.notify(Rejected(pull.id, pull.lo, pull.hi, UnknownKey.__name__, "it has been deleted"))
