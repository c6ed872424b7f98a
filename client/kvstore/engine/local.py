"""A job of one worker, with its coordinator and its server in this process and on the caller's thread."""

import time

from kvserver.core.control.coordinator import Coordinator
from kvserver.core.server.shard import Shard
from kvserver.observe.timeline import JobClock
from kvserver.observe.tracers import ShardTracer
from kvserver.updates import TorchUpdates
from kvserver.wire.control import Fail, JoinServer, JoinWorker, Stop
from kvstore.engine.base import Engine

_WORKER, _SERVER = b"worker", b"server"


class LocalEngine(Engine):
    def __init__(self, hello: JoinWorker, timeout_s: float) -> None:
        super().__init__(hello, timeout_s)
        self._coordinator = Coordinator(workers=1, servers=1, whole_keys=True)
        self.updates = TorchUpdates()
        self._shard = Shard(self.updates)
        self._coordinator.receive(_SERVER, JoinServer(hello.host, hello.label, "this process", b"", True))
        self._kick()
        self._observer.begin(hello.label)
        if (timeline := self._observer.timeline) is not None:
            timeline.set_clock(JobClock().read(timeline.ask_clock()))
            self._shard.observer = ShardTracer(timeline)

    def _kick(self) -> None:
        with self._lock:
            try:
                while self._exchange_control() | self._exchange_data():
                    pass
            except BaseException as error:
                # Ctrl-C or a failed allocation has left a message half handled.
                self.worker.dismiss(Fail("KVStoreError", f"a call was broken off by {error!r}").error())
                raise
            callbacks = self._collect()
        self._run(callbacks)

    def _disconnect(self) -> None:
        self._shard = Shard(self.updates)

    def _exchange_control(self) -> bool:
        for message in self.worker.drain_control():
            self._coordinator.receive(_WORKER, message)
        messages = self._coordinator.drain()
        for peer, message in messages:
            if peer == _WORKER:
                self.worker.receive_control(message)
            elif (
                not isinstance(message, Stop | Fail)
                and (answer := self._shard.receive_control(message)) is not None
            ):
                self._coordinator.receive(_SERVER, answer)
        return bool(messages)

    def _exchange_data(self) -> bool:
        batches = self.worker.drain(time.monotonic())
        for _, batch in batches:
            self._shard.receive(0, batch, time.monotonic())
        answers = self._shard.drain(time.monotonic())
        for _, batch in answers:
            self.worker.receive(0, batch, time.monotonic())
        return bool(batches or answers)
