"""Runs deferred updates on the CUDA streams that `step()` would have used."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor


class TrainingStreams:
    """For each GPU of a model, the stream on which the script last called the model or stepped."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._gpus = {parameter.device for parameter in parameters if parameter.is_cuda}
        self.note()

    def note(self) -> None:
        self._streams = [torch.cuda.current_stream(device) for device in self._gpus]

    def are_current(self) -> bool:
        return all(torch.cuda.current_stream(stream.device) == stream for stream in self._streams)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Work queued inside goes where `step()` would have put it, and the reader's streams wait for it."""
        if self.are_current():
            yield
            return
        with contextlib.ExitStack() as stack:
            for stream in self._streams:
                stack.callback(torch.cuda.current_stream(stream.device).wait_stream, stream)
                stack.enter_context(torch.cuda.stream(stream))
            yield
