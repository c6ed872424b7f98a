"""Runs deferred updates on the CUDA streams that `step()` would have used."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor


class TrainingStreams:
    """For each GPU of a model, the stream on which the script last called the model or stepped."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._gpus = {parameter.device for parameter in parameters if parameter.is_cuda}
        self._readers: set[torch.cuda.Stream] = set()
        self.note()

    def current(self) -> list[torch.cuda.Stream]:
        return [torch.cuda.current_stream(device) for device in self._gpus]

    def note(self) -> None:
        self._streams = self.current()

    def add_readers(self) -> None:
        """Have the current streams wait for every later update, as those that FSDP gathers on must."""
        self._readers.update(set(self.current()).difference(self._streams))

    def are_current(self) -> bool:
        return all(torch.cuda.current_stream(stream.device) == stream for stream in self._streams)

    @contextlib.contextmanager
    def on_new_thread(self, streams: list[torch.cuda.Stream] | None = None) -> Iterator[None]:
        """Work queued inside goes to `streams`, by default the training streams."""
        with contextlib.ExitStack() as stack:
            for stream in self._streams if streams is None else streams:
                torch.cuda.set_device(stream.device)  # A new thread would take memory on GPU 0.
                stack.enter_context(torch.cuda.stream(stream))
            yield

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Work queued inside goes where `step()` would have put it, and the reader's streams wait for it."""
        if not self._readers and self.are_current():
            yield
            return
        with contextlib.ExitStack() as stack:
            for stream in self._streams:
                for reader in {torch.cuda.current_stream(stream.device), *self._readers} - {stream}:
                    stack.callback(reader.wait_stream, stream)
                stack.enter_context(torch.cuda.stream(stream))
            yield
