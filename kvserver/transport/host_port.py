"""The connections between the workers of a host, over which they sum their pushes in shared memory."""

import logging
import threading
from collections.abc import Callable

from kvserver.core.worker.host.sums import Dial, Outgoing
from kvserver.core.worker.owners import End
from kvserver.errors import ProtocolError
from kvserver.transport import shared_memory
from kvserver.transport.auth import Tickets
from kvserver.transport.event_loop import EventLoop
from kvserver.transport.rings import Copies
from kvserver.transport.shared_memory import SharedMemoryListener, SharedMemoryPeer
from kvserver.wire.control import Neighbour
from kvserver.wire.data import Batch
from kvserver.wire.tickets import Connection, sender_secret

logger = logging.getLogger("kvstore")

# A neighbour needs the GIL in order to accept, and its script may hold that for a while.
_OFFER_S = 60.0


class HostPort:
    def __init__(
        self, loop: EventLoop, receive: Callable[[End, Batch], None], hung_up: Callable[[End], None]
    ) -> None:
        """A received batch's payloads are valid until it is acknowledged."""
        self.own = -1
        """This worker's number. Its batches to itself are passed on as they are."""
        self._loop = loop
        self._receive = receive
        self._hung_up = hung_up
        self._peers: dict[End, SharedMemoryPeer] = {}
        self._unsent: dict[End, list[Batch]] = {}
        """For the connections that are being made. The link's window bounds each list."""
        self._ended: set[End] = set()
        loop.callback(self._close)

    def listen(self, mailbox: str, tickets: Tickets) -> None:
        """In a ticket, the place of the attempt is taken by the generation."""
        tickets.set_job(0)
        try:
            SharedMemoryListener(
                self._loop,
                mailbox,
                tickets,
                lambda one, peer: self._adopt(End(one.attempt, one.sender, True), peer),
            )
        except OSError as error:
            logger.warning("cannot share memory with this host's other workers: %s", error)

    def send(self, outgoing: list[Outgoing]) -> None:
        copies: Copies = {}
        for end, item in outgoing:
            self._send(end, item, copies)

    def _send(self, end: End, item: Batch | Dial | None, copies: Copies) -> None:
        if isinstance(item, Dial):
            if end.neighbour != self.own:
                self._dial(end, *item)
        elif item is None:
            self._hang_up(end)
        elif peer := self._peers.get(end):
            peer.send(item, copies)
        elif end.neighbour == self.own:
            self._receive(end._replace(serves=not end.serves), item)
            self._loop.act_soon()
        elif end in self._unsent:
            self._unsent[end].append(item)

    def _dial(self, end: End, neighbour: Neighbour, size_bytes: int) -> None:
        """An offer waits for the neighbour, which is making its own. So it needs a thread."""
        connection = Connection(self.own, 0, end.generation)
        credentials = connection.name, connection.ticket(sender_secret(neighbour.secret, self.own, 0))

        def offer() -> None:
            peer = shared_memory.offer(self._loop, neighbour.mailbox, *credentials, size_bytes, _OFFER_S)
            try:
                self._loop.events.call_soon_threadsafe(self._adopt, end, peer)
            except RuntimeError:  # The loop has been closed.
                if peer:
                    peer.close_socket()

        self._unsent[end] = []
        threading.Thread(target=offer, name="kvstore-neighbour", daemon=True).start()

    def _adopt(self, end: End, peer: SharedMemoryPeer | None) -> None:
        def read() -> None:
            assert peer is not None
            try:
                for batch in peer.receive():
                    self._receive(end, batch)
            except ProtocolError as error:
                logger.warning("refused a message from worker %d on this host: %s", end.neighbour, error)
                peer.close()
            if peer.is_closed:
                self._hung_up(end)

        unsent = self._unsent.pop(end, [])
        if end in self._ended or end in self._peers:
            if peer:
                peer.close()
        elif peer is None:
            logger.warning("cannot share memory with worker %d, so each sends its own pushes", end.neighbour)
            self._hung_up(end)
            self._loop.act_soon()
        else:
            self._peers[end] = peer
            peer.watch(read)
            for batch in unsent:
                peer.send(batch, {})

    def _hang_up(self, end: End) -> None:
        if end in self._ended:
            return
        self._ended.add(end)
        if peer := self._peers.pop(end, None):
            peer.close()
        elif end.neighbour == self.own:
            self._hung_up(end._replace(serves=not end.serves))
            self._loop.act_soon()

    def _close(self) -> None:
        for peer in self._peers.values():
            peer.close()
