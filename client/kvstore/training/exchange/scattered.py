"""Averages gradients within a host by its process group, so that only each worker's part leaves its GPU.

A group of gradients is reduce-scattered over the host, each part is averaged with those of the other hosts
through the store, and the parts are gathered. All of a host's workers must make these collective calls in one
order, whatever their scripts read and when. So a thread of its own makes them: it scatters from the model's
last parameter to its first, and then gathers from the first to the last.
"""

import contextlib
import math
import queue
from collections.abc import Iterator

import torch
from torch import Tensor

from kvstore.store import Handle, KVStore, lowlevel
from kvstore.training import lazy
from kvstore.training.exchange.gradient_calls import take_gradient
from kvstore.training.exchange.host_group import HostGroup
from kvstore.training.exchange.norms.scaling import GradientScaling
from kvstore.training.exchange.parameters.groups import Group
from kvstore.training.exchange.parameters.transfer import PendingCall


class ScatteredCall(PendingCall):
    """As in a `Bucket`, the values lie side by side, and are followed by a flag for each gradient."""

    def __init__(
        self, round: "ScatteredRound", group: Group, priority: float, scaling: GradientScaling
    ) -> None:
        gradients = [take_gradient(slot) for slot in group.slots]
        tensors = []
        for slot, gradient in zip(group.slots, gradients, strict=True):
            scaling.measure(slot, gradient)
            tensors.append(torch.zeros_like(slot.values) if gradient is None else gradient.to_dense())
        handle, self.end = lowlevel.begin_call(round.kv, f"the host's mean of {group.keys[0]!r}")
        super().__init__(handle, tensors)
        self.group, self._round, self._priority = group, round, priority
        self._host = host = round.host
        self._had = [gradient is not None for gradient in gradients]
        self._sizes = [*(slot.layout.values for slot in group.slots), len(tensors)]
        self._computed = torch.cuda.current_stream(host.device).record_event() if tensors[0].is_cuda else None
        self._part = tensors[0].new_empty(0)
        self._between_hosts: Handle | None = None

    def wait(self) -> None:
        if self._round.unsent and not self.is_completed():
            raise RuntimeError(
                f"the gradient of {self.group.slots[0].name!r} is read during backward(), but the host's "
                "process group gathers the means only afterwards. Read it later, or set KV_HOST_SUM=0."
            )
        super().wait()

    def peek(self) -> list[Tensor | None]:
        return [one if had else None for one, had in zip(self._tensors, self._had, strict=True)]

    def results(self) -> list[Tensor | None]:
        means, self._tensors = self.peek(), []
        return means

    # These run on the round's thread.

    def scatter(self) -> None:
        backend, counterparts = self._host.backend, self._host.counterparts
        if self._computed is not None:
            self._computed.wait()
        parts, (*views, flags) = self._new_buffer()
        for slot, tensor, view in zip(self.group.slots, self._tensors, views, strict=True):
            torch.div(tensor, backend.size(), out=slot.layout.shaped(view))
        flags.copy_(torch.tensor(self._had, device="cpu"), non_blocking=True)
        self._part = torch.empty_like(parts[0])
        backend.reduce_scatter([self._part], [parts]).wait()
        if counterparts is not None:
            key = f"{self.group.keys[0]}, {self._part.numel()} values of {self._part.dtype}"
            self._between_hosts = counterparts.pushpull(
                key, self._part, priority=self._priority, op="mean", async_op=True
            )

    def gather(self) -> None:
        if self._between_hosts is not None:
            self._between_hosts.wait()
        parts, (*views, flags) = self._new_buffer()
        self._host.backend.allgather([parts], [self._part]).wait()
        for slot, tensor, view in zip(self.group.slots, self._tensors, views, strict=True):
            tensor.copy_(slot.layout.shaped(view))
        if not all(self._had):
            self._had = flags.ne(0).tolist()
        self._part, self._between_hosts = self._part.new_empty(0), None

    def _new_buffer(self) -> tuple[list[Tensor], list[Tensor]]:
        """One buffer, as a part for each worker, and as views of the gradients and the flags."""
        workers, size = self._host.backend.size(), sum(self._sizes)
        buffer = self._part.new_empty(math.ceil(size / workers) * workers)
        buffer[size:] = 0
        return list(buffer.chunk(workers)), list(buffer[:size].split(self._sizes))


class ScatteredRound:
    def __init__(self, kv: KVStore, host: HostGroup, groups: list[Group]) -> None:
        """`groups` must be the same on all workers, and all of them must be sent."""
        self.kv, self.host = kv, host
        self.unsent = set(groups)
        self._order = sorted(groups, key=lambda group: -group.slots[0].layout.position)
        self._sent: queue.SimpleQueue[ScatteredCall] = queue.SimpleQueue()
        self._open: dict[Group, ScatteredCall] = {}

    def send(self, group: Group, priority: float, scaling: GradientScaling) -> PendingCall:
        if len(self.unsent) == len(self._order):
            lowlevel.in_background(self.kv, "the host's means of the gradients", self._run)
        self.unsent.remove(group)
        self._sent.put(call := ScatteredCall(self, group, priority, scaling))
        return call

    def _run(self) -> None:
        try:
            with self._on_own_stream(), lazy.in_default_modes(), torch.no_grad():
                for group in self._order:
                    while group not in self._open:
                        call = self._sent.get(timeout=lowlevel.job(self.kv).timeout_s)
                        self._open[call.group] = call
                    self._open[group].scatter()
                    if self.host.counterparts is None:  # No network is there to wait for.
                        self._gather(group)
                for group in reversed(self._order) if self.host.counterparts is not None else ():
                    self._gather(group)
        except Exception as error:
            lowlevel.abort(self.kv, error)  # The host's other workers are waiting for this one.

    def _gather(self, group: Group) -> None:
        call = self._open.pop(group)
        call.gather()
        if self.host.device.type == "cuda":
            torch.cuda.current_stream().record_event(torch.cuda.Event(blocking=True)).synchronize()
        call.end()

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        if self.host.stream is None:
            yield
            return
        torch.cuda.set_device(self.host.device)  # A new thread would take memory on GPU 0.
        with torch.cuda.stream(self.host.stream):
            yield
