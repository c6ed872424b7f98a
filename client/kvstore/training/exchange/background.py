"""Runs the parts of a round that need a GPU's results on the host, so that the training thread goes on."""

import functools
import threading
from collections.abc import Callable, Iterable

from kvstore.store import Handle, KVStore, lowlevel
from kvstore.training import lazy
from kvstore.training.lazy.cuda_streams import TrainingStreams


class Background:
    def __init__(self, kv: KVStore, streams: TrainingStreams) -> None:
        self._kv = kv
        self._streams = streams
        self._last: threading.Event | None = None
        self._lock = threading.Lock()

    def start(self, text: str, send: Callable[[], Iterable[Handle]]) -> Handle:
        """Call `send` on another thread, after the last one. The result completes when its handles have.

        Its work on a GPU follows what the caller has queued so far. `text` says what a wait is for.
        """
        streams, sent = self._streams.current(), threading.Event()

        def work(earlier: threading.Event | None) -> None:
            try:
                if earlier is not None:
                    earlier.wait()
                with self._streams.on_new_thread(streams), lazy.in_default_modes():
                    handles = list(send())
            finally:
                sent.set()
            for handle in handles:
                handle.wait()
                _ = handle.weight  # For a push, this waits until its round has closed.

        with self._lock:
            handle = lowlevel.in_background(self._kv, text, functools.partial(work, self._last))
            self._last = sent
        return handle
