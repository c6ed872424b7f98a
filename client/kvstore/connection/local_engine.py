"""The engine of a one-worker job. Its coordinator and server run in this process, on the caller's thread."""

import time

import psutil

from kvserver.core.control.coordinator import Coordinator
from kvserver.core.shard.shard import Shard
from kvserver.core.worker.owners import End
from kvserver.core.worker.replies import Reply
from kvserver.errors import KVStoreError
from kvserver.observe.memory import spare_bytes
from kvserver.observe.timeline import JobClock
from kvserver.observe.tracers import ShardTracer
from kvserver.updates import TorchUpdates
from kvserver.wire.control import Control, Fail, JoinServer, JoinWorker, Stop
from kvserver.wire.data import Batch
from kvstore.connection.engine import Callback, Engine, run_callbacks

_WORKER, _SERVER = b"worker", b"server"


class LocalEngine(Engine):
    def __init__(self, hello: JoinWorker, timeout_s: float) -> None:
        super().__init__(hello, timeout_s)
        self._coordinator = Coordinator(workers=1, servers=1, whole_keys=True)
        self.updates = TorchUpdates(spare_bytes=spare_bytes)
        self._shard = Shard(self.updates)
        # It gets no probes, so it cannot say how much memory is free by the time of a request.
        server = JoinServer(hello.host, hello.label, "this process", b"", True)
        self._coordinator.receive(_SERVER, server._replace(free_bytes=psutil.virtual_memory().total))
        self._flush()
        self._observer.begin(hello.label)
        if (timeline := self._observer.timeline) is not None:
            timeline.set_clock(JobClock().read(timeline.ask_clock()))
            self._shard.observer = ShardTracer(timeline)

    def _flush(self) -> None:
        callbacks: list[Callback] = []
        with self._copy_lock:
            try:
                replies: list[Reply] = []
                while True:
                    batches, messages, due = self._process(replies)
                    callbacks += due
                    answered = self._coordinate(messages)
                    replies = self._serve(batches)
                    if not (answered or batches or replies):
                        break
            except BaseException as error:
                # Ctrl-C or a failed allocation has left a message half handled.
                with self._lock:
                    self.worker.disconnect(KVStoreError(f"a call was interrupted by {error!r}"))
                raise
        run_callbacks(callbacks)

    def _disconnect(self) -> None:
        self._shard = Shard(self.updates)

    def _coordinate(self, messages: list[Control]) -> bool:
        """Exchange messages with the coordinator, and return whether it sent any."""
        for message in messages:
            self._coordinator.receive(_WORKER, message)
        answers = self._coordinator.drain()
        for peer, message in answers:
            if peer == _WORKER:
                with self._lock:
                    self.worker.receive_control(message)
            elif (
                not isinstance(message, Stop | Fail)
                and (answer := self._shard.receive_control(message)) is not None
            ):
                self._coordinator.receive(_SERVER, answer)
        return bool(answers)

    def _serve(self, batches: list[tuple[int | End, Batch]]) -> list[Reply]:
        # No timer runs here that would send a late acknowledgement, so neither side may hold one back.
        for _, batch in batches:
            self._shard.receive(0, batch._replace(patient=False), time.monotonic())
        now_s = time.monotonic()
        return [Reply(0, batch._replace(patient=False), now_s) for _, batch in self._shard.drain(now_s)]
