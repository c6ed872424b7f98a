"""Bounds the Python calls and the messages of a steady step, so that speed cannot slip unnoticed.

Timers and pings only add to a step's counts, so the least over some steps does not depend on the clock. The
bounds leave a fifth to spare. Raise one only for something that is worth the time: `make bench-quick` tells.
"""

import os
import sys

import numpy as np
import pytest
import torch
from torch import nn

import kvserver
import kvstore
from kvserver.core.link import flow_control, window
from kvserver.limits import KIB, MIB
from kvserver.server import Server
from kvserver.transport.data import DataPort
from kvstore.connection import remote_engine
from kvstore.store import factory
from kvstore.training.exchange.pace import Pace
from tests.jobs import FORK, run_job

OURS = tuple(os.path.dirname(package.__file__) for package in (kvserver, kvstore))
TRAINING, BACKGROUND, SERVER, MESSAGES = range(4)
WORKERS, STEPS, SLICE_BYTES = 2, 12, 64 * KIB


def steady_counts(monkeypatch, make_model):
    """For one worker: the calls on its two threads, its share of the server's, and its messages both ways."""
    counts = np.frombuffer(FORK.RawArray("q", 4 * (WORKERS + 1)), np.int64).reshape(-1, 4)

    def counter(process, thread):
        def count(frame, event, _):
            if event == "call" and frame.f_code.co_filename.startswith(OURS):
                counts[process, thread] += 1
                counts[process, MESSAGES] += frame.f_code is DataPort._transmit.__code__

        return count

    def counted(owner, name, thread, process):
        def run(*arguments):
            sys.setprofile(counter(process(), thread))
            real(*arguments)

        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, run)

    counted(Server, "run", SERVER, lambda: WORKERS)
    counted(remote_engine.RemoteEngine, "_serve", BACKGROUND, lambda: int(os.environ["KV_RANK"]))
    # Encrypted TCP, with slices of one size and no timer that could fire within a step.
    monkeypatch.setattr(factory, "host_id", lambda: f"host of {os.getpid()}")
    monkeypatch.setattr(window, "_SLICE_SLACK", np.inf)
    monkeypatch.setattr(window, "_WINDOW_BYTES_FIRST", 64 * MIB)
    monkeypatch.setattr(flow_control, "ACKNOWLEDGE_S", 1)
    for module in (remote_engine, kvserver.server):
        monkeypatch.setattr(module, "TIMER_S", 1)

    def body(kv):
        model = kvstore.DistributedDataParallel(make_model(), kv)
        optimizer = kvstore.DistributedOptimizer(torch.optim.AdamW(model.parameters()), model)
        inputs, totals = torch.randn(2, next(model.parameters()).shape[1]), []
        for _ in range(STEPS):
            sys.setprofile(counter(kv.rank, TRAINING))
            optimizer.zero_grad()
            model(inputs).sum().backward()
            model.clip_grad_norm_(1e9)
            optimizer.step()
            model.synchronize()
            sys.setprofile(None)
            together.wait()
            totals.append(counts.sum(0))
            together.wait()
        return np.diff(totals[3:], axis=0).min(0) / WORKERS

    together = FORK.Barrier(WORKERS)
    return run_job(body, WORKERS)[0]


def test_a_slice_costs_two_messages_and_few_calls(monkeypatch):
    slices = 4 * 1024 * 1024 * 4 / SLICE_BYTES
    counts = steady_counts(monkeypatch, lambda: nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(4))))
    assert 2 <= counts[MESSAGES] / slices < 2.4
    assert 10 < counts[BACKGROUND] / slices < 68
    assert 10 < counts[SERVER] / slices < 76


@pytest.mark.parametrize(("keeps_up", "calls_max"), [(False, 46), (True, 17)])
def test_small_parameters_share_their_messages_and_cost_few_calls_each(monkeypatch, keeps_up, calls_max):
    def make_model():
        return nn.Sequential(*(one for _ in range(40) for one in (nn.Linear(24, 24), nn.LayerNorm(24))))

    monkeypatch.setattr(Pace, "wait_limit_s", lambda *_: 60 * keeps_up)
    counts = steady_counts(monkeypatch, make_model)
    assert 3 < counts[TRAINING] / 160 < calls_max
    # Three calls, each with a push, a reply and at most an acknowledgement, however few of them share a turn.
    assert counts[MESSAGES] <= 10
