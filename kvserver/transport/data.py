"""Data connections, which carry values. Each end has one ROUTER socket, and identifies peers by number.

A peer on the same host is connected too, but its batches go through shared memory. The connecting end makes a
broken connection again, with a new ticket and new keys, and both ends then repeat what was not acknowledged.
"""

import functools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import msgpack
import zmq

# Imported early so that its exit handler runs after ours, which may still have zero-copy sends to do.
import zmq.utils.garbage

from kvserver.core.link.flow_control import Link
from kvserver.core.link.resumption import is_repeated
from kvserver.errors import KVStoreError, ProtocolError
from kvserver.limits import DATA_FRAME_BYTES_MAX
from kvserver.transport.address import Address, process_label
from kvserver.transport.cipher import Cipher
from kvserver.transport.event_loop import EventLoop
from kvserver.transport.packer import Packer
from kvserver.transport.rings import Copies
from kvserver.transport.shared_memory import SharedMemoryPeer
from kvserver.transport.tcp import Congestion
from kvserver.wire.data import Batch, Packing
from kvserver.wire.dtypes import Buffer
from kvserver.wire.framing import decode_batch, encode_batch


@dataclass
class DataPeer:
    received: int = 0
    """How many batches with entries have been passed on. Its link may get them a little later."""
    attempt: int = 0
    identity: bytes = b""
    """ZeroMQ's name for its newest connection."""
    origin: tuple[int, Address | None] = (-1, None)
    """At a server: that connection's descriptor, and where it comes from."""
    cipher: Cipher | None = None
    """None in a job without encryption."""
    connected: bool = False
    ignored: bool = False
    shared: SharedMemoryPeer | None = None
    packing: Packing = Packing.OFF
    byte_s: float = 0.0
    """These two are the peer's wish for packing and its link's seconds a byte, from its last batch."""

    def close_shared(self) -> None:
        shared, self.shared = self.shared, None
        if shared:
            shared.close()


class DataPort(ABC):
    def __init__(
        self,
        loop: EventLoop,
        receive: Callable[[int, Batch, bool], None],
        fault: Callable[[int, KVStoreError], None],
        link_to: Callable[[int], Link | None],
    ) -> None:
        """Call `receive(peer, batch, owned)` for each batch, and `fault` when a peer or its link fails.

        With `owned`, `receive` may keep the payloads. Otherwise they are valid until they are acknowledged.
        """
        self._loop = loop
        self._receive = receive
        self._fault = fault
        self._link_to = link_to
        self._socket = loop.socket(loop.context(), zmq.ROUTER)
        # TCP keepalive detects a broken link while it is idle. ZeroMQ's heartbeats would queue behind data.
        self._socket.tcp_keepalive = 1
        self._socket.tcp_keepalive_idle = self._socket.tcp_keepalive_intvl = 5
        self._socket.tcp_keepalive_cnt = 6
        self._congestion = Congestion(loop)
        self._encode = msgpack.Packer().pack
        self._packer = Packer()
        self._readers = 1
        """How many peers across the network get each result."""
        self._peers: defaultdict[int, DataPeer] = defaultdict(DataPeer)
        self._numbers: dict[bytes, int] = {}
        """By the identity of each peer's newest connection."""
        loop.callback(self._close)
        self._channel = loop.watch(self._socket, self._read, DATA_FRAME_BYTES_MAX)

    def send(self, batches: Iterable[tuple[int, Batch]]) -> None:
        """Send each batch to its peer. Large payloads must not change until they have arrived."""
        copies: Copies = {}
        for number, batch in batches:
            peer = self._peers[number]
            if peer.shared:
                peer.shared.send(batch, copies)
            elif peer.connected:  # Otherwise `_resume` gets it from the link.
                self._transmit(peer, batch)

    def ignore(self, number: int) -> None:
        """Free the memory of a peer that was dropped, and ignore what it still sends."""
        self._forget(number)
        self._peers[number].ignored = True

    @abstractmethod
    def _read(self) -> None:
        """Pass the next message to `_take`."""

    def _forget(self, number: int) -> None:
        if peer := self._peers.pop(number, None):
            peer.close_shared()
            self._numbers.pop(peer.identity, None)

    def _switch(self, number: int, identity: bytes, cipher: Cipher | None) -> None:
        """From now on, take this peer's messages only from this connection."""
        peer = self._peers[number]
        self._numbers.pop(peer.identity, None)
        self._numbers[identity] = number
        peer.identity, peer.cipher = identity, cipher

    def _resume(self, number: int) -> None:
        peer, link = self._peers[number], self._link_to(number)
        peer.connected = True
        for batch in link.unacknowledged() if link and not peer.shared else ():
            self._transmit(peer, batch)

    def _transmit(self, peer: DataPeer, batch: Batch) -> None:
        frames: list[Buffer] = [b""]

        def attach(payload: Buffer) -> int:
            frames.append(payload)
            return len(frames) - 1

        packed = self._packer.pack(batch, peer.packing, peer.byte_s, self._readers)
        frames[0] = encode_batch(packed, attach, self._encode)
        if peer.cipher:
            peer.connected = self._channel.send(peer.identity, peer.cipher.seal(frames))
        else:
            peer.connected = self._channel.send(peer.identity, *frames)

    def _adopt(self, number: int, shared: SharedMemoryPeer) -> None:
        def read() -> None:
            try:
                for batch in shared.receive():
                    self._receive(number, batch, False)
            except (ProtocolError, MemoryError) as error:
                self._refuse(number, error)

        peer = self._peers[number]
        peer.close_shared()
        if peer.ignored:
            shared.close()
        else:
            peer.shared = shared
            shared.watch(read)

    def _close(self) -> None:
        for number in list(self._peers):
            self._forget(number)

    def _take(self, identity: bytes, frames: list[Buffer]) -> None:
        if (number := self._numbers.get(identity)) is None:
            return
        peer = self._peers[number]
        try:
            if cipher := peer.cipher:
                batch = decode_batch(cipher.open_header(frames[0]), cipher.next_payload)
            else:
                batch = decode_batch(frames[0], functools.partial(_payload_among, frames))
            # A peer with shared memory sends here only if its offer timed out just as we accepted it.
            if peer.shared:
                peer.close_shared()
            peer.packing, peer.byte_s = batch.packing, batch.byte_s
            if not (batch.entries and is_repeated(batch, peer.received)):
                peer.received += bool(batch.entries)
                self._receive(number, batch, True)
        except (ProtocolError, MemoryError) as error:
            self._refuse(number, error)

    def _refuse(self, number: int, error: ProtocolError | MemoryError) -> None:
        # Ignore the peer from now on, since its later messages may depend on this one.
        self.ignore(number)
        if isinstance(error, MemoryError):
            self._fault(number, KVStoreError(f"{process_label()} ran out of memory: {error}"))
        else:
            self._fault(number, ProtocolError(f"refused a message on data connection {number}: {error}"))


def _payload_among(frames: list[Buffer], place: int, size_bytes: int) -> Buffer:
    if not 0 < place < len(frames) or len(frames[place]) != size_bytes:
        raise ProtocolError(f"a payload of {size_bytes} bytes is missing, or has another size")
    return frames[place]
