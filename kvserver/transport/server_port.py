"""A server's end of the data connections, which `data` describes."""

import contextlib
from collections.abc import Collection, Iterable

from kvserver.limits import FIRST_CLIENT, FIRST_SHARD
from kvserver.transport import shared_memory
from kvserver.transport.address import Address
from kvserver.transport.auth import Tickets
from kvserver.transport.authenticator import Authenticator
from kvserver.transport.cipher import Cipher
from kvserver.transport.data import DataPort
from kvserver.wire.tickets import Connection


class ServerPort(DataPort):
    mailbox = ""
    """The name of the Unix socket at which workers on this host offer shared memory."""

    def listen(self, address: Address, tickets: Tickets, encrypted: bool) -> Address:
        self._tickets, self._encrypted = tickets, encrypted
        self._copy_threshold = self._socket.copy_threshold
        self._socket.plain_server = True
        self._authenticator = Authenticator(
            self._loop, self._socket, address, tickets.identify, self._congestion.adopt
        )
        if shared_memory.enabled():
            with contextlib.suppress(OSError):
                name = shared_memory.new_mailbox()
                shared_memory.SharedMemoryListener(
                    self._loop, name, tickets, lambda offered, shared: self._adopt(offered.sender, shared)
                )
                self.mailbox = name
        return self._authenticator.address

    def begin_job(self, job: int, senders: int, elastic: bool) -> None:
        self._tickets.set_job(job)
        self._authenticator.expected = senders
        # An elastic job's rounds go on while replies to a frozen worker are still queued. Without a copy,
        # later rounds would overwrite those replies. Encrypting makes a copy anyway.
        self._socket.copy_threshold = 2**30 if elastic and not self._encrypted else self._copy_threshold

    def end_job(self) -> None:
        self._tickets.set_job(None)
        for number in [number for number in self._peers if number < FIRST_SHARD]:
            self._forget(number)

    def set_clients(self, numbers: Collection[int]) -> None:
        """Let these clients connect, and forget all others."""
        self._tickets.set_clients(numbers)
        self._authenticator.of_clients = len(numbers)
        for number in [number for number in self._peers if number >= FIRST_CLIENT and number not in numbers]:
            self._forget(number)

    def set_shards(self, present: int, gone: Iterable[int]) -> None:
        """The other shards connect for the changes to their replicas."""
        self._authenticator.of_shards = present
        for number in gone:
            self.ignore(FIRST_SHARD + number)

    def is_connected(self, sender: int) -> bool:
        """Whether a sender's connection stands, as the kernel sees it. Any thread may ask."""
        descriptor, origin = peer.origin if (peer := self._peers.get(sender)) else (-1, None)
        return origin is not None and self._authenticator.origin(descriptor) == origin

    def _read(self) -> None:
        arrival = self._channel.receive_from_peer()
        if arrival.identity != arrival.user:
            return
        if not arrival.opens:
            self._take(arrival.identity, arrival.frames)
            return
        self._authenticator.prove(arrival.descriptor)
        connection = Connection.named(arrival.user)
        if connection is None or (secret := self._tickets.secret_for(connection)) is None:
            return
        peer = self._peers[connection.sender]
        if connection.attempt > peer.attempt and not peer.ignored:
            peer.attempt = connection.attempt
            peer.origin = arrival.descriptor, self._authenticator.origin(arrival.descriptor)
            cipher = Cipher(connection.cipher_secret(secret), serves=True) if self._encrypted else None
            self._switch(connection.sender, arrival.identity, cipher)
            self._readers = sum(not (one.shared or one.ignored) for one in self._peers.values())
            self._resume(connection.sender)
