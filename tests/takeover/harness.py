"""Runs one script for torch's DDP as it is, and after `kvstore.patch()`."""

import contextlib
import io
import os
from unittest import mock

import torch
from torch import nn

import kvstore
from kvstore.takeover import wrapper
from tests.training.harness import Run, sgd


@contextlib.contextmanager
def patched(**options):
    """Yields what kvstore says meanwhile."""
    with mock.patch.dict(os.environ), contextlib.redirect_stderr(said := io.StringIO()):
        kvstore.patch(**options)
        yield said


def unpatched():
    return mock.patch.object(wrapper, "take_over", return_value=False)


class TorchRun(Run):
    """It uses only torch's names. With `kv`, it expects to be taken over."""

    def wrap(self, net, optimizer=None, kind=nn.parallel.DistributedDataParallel, **options):
        model = kind(net, **options)
        assert isinstance(model, kvstore.DistributedDataParallel) == self.ours
        return model, sgd(net.parameters()) if optimizer is None else optimizer

    @staticmethod
    def clip(model, max_norm, norm_type=2.0):
        return nn.utils.clip_grad_norm_(model.parameters(), max_norm, norm_type)


def runs_as_before(kv, script, **options):
    """`script(run)` returns tensors or numbers, nested at will. Returns what kvstore said."""
    with unpatched():
        expected = script(TorchRun())
    with patched(**options) as said:
        found = script(TorchRun(kv))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)
    return said.getvalue()
