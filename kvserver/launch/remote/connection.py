"""A launcher's end of its connection to an agent: calls, exit statuses, and the output to print."""

import contextlib
import itertools
import logging
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from kvserver.launch.host import HostLost
from kvserver.launch.remote.channel import AgentChannel
from kvserver.wire.control import Fail

logger = logging.getLogger("kvserver")

_printing = threading.Lock()


class AgentConnection:
    """A `MachineConnection`."""

    def __init__(
        self, name: str, channel: AgentChannel, silence_s: float, hang_up: Callable[[], str]
    ) -> None:
        """`hang_up` cuts the connection and frees it, and returns the other end's last words, if any."""
        self.lost = ""
        self._name = name
        self._channel = channel
        self._hang_up = hang_up
        self._is_closing = False
        self._lock = threading.Lock()
        self._serials = itertools.count()
        self._calls: dict[int, Future[Any]] = {}
        self._exits: dict[int, int] = {}
        self._output = queue.SimpleQueue[tuple[int, bytes] | None]()
        """The agent limits how much of it there is."""
        self._threads = [
            threading.Thread(target=self._receive, args=[silence_s], daemon=True),
            threading.Thread(target=self._print, daemon=True),
        ]
        for thread in self._threads:
            thread.start()
        channel.start_heartbeats()

    def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        return self._submit(method, *arguments, **options).result()

    def send_signal(self, number: int, signal_number: int) -> None:
        self._submit("send_signal", number, signal_number)

    def exit_status(self, number: int) -> int | None:
        return self._exits.get(number)

    def close(self) -> None:
        """Return once the agent has ended, or is given up, and all of its output is printed."""
        self._is_closing = True
        self._send("goodbye")
        for thread in self._threads:
            thread.join()

    def _submit(self, method: str, *arguments: Any, **options: Any) -> "Future[Any]":
        outcome: Future[Any] = Future()
        with self._lock:
            if self.lost:
                outcome.set_exception(HostLost(self.lost))
                return outcome
            self._calls[serial := next(self._serials)] = outcome
        self._send("call", serial, method, arguments, options)
        return outcome

    def _send(self, *message: Any) -> None:
        with contextlib.suppress(OSError):  # The receiving thread notices too.
            self._channel.send(*message)

    def _receive(self, silence_s: float) -> None:
        try:
            while True:
                match self._channel.receive(silence_s):
                    case "result", serial, value:
                        self._calls.pop(serial).set_result(value)
                    case "error", serial, kind, text:
                        self._calls.pop(serial).set_exception(Fail(kind, f"on {self._name}: {text}").error())
                    case "exit", number, status:
                        self._exits[number] = status
                    case "output", descriptor, lines:
                        self._output.put((descriptor, lines))
        except OSError as error:
            text = f"lost the connection to {self._name}: {self._hang_up() or error.strerror or error}"
        if not self._is_closing:
            logger.warning("%s", text)
        with self._lock:
            self.lost = text
        for outcome in self._calls.values():
            outcome.set_exception(HostLost(text))
        self._output.put(None)

    def _print(self) -> None:
        while piece := self._output.get():
            descriptor, lines = piece
            # A job goes on if the reader of its output has gone.
            with _printing, contextlib.suppress(OSError):
                while lines:
                    lines = lines[os.write(descriptor, lines) :]
            self._send("printed")
