"""The closing lines name the change that fits what the run waited for."""

import dataclasses
from types import SimpleNamespace

import pytest

from kvserver.observe.stats import Stats
from kvstore.integrations import report

WAITS = Stats(0, 100, 1.0, 0.6, 0.4, 0.4, 0.9, 1e6, 1e6, (), "Add servers.", 100, 0, packing_ratio=0.5)


@pytest.mark.parametrize(
    ("stats", "facts", "advice"),
    [
        ({"wait_s": 0.01}, {}, "no change would gain much"),
        ({}, {}, "--compression"),
        ({"wait_s": 0.8, "wait_sending_s": 0.8}, {}, "--diloco"),
        ({"clip_waits": 90}, {}, "--approximate-clipping"),
        ({"clip_waits": 90}, {"approximate": True}, "--compression"),
        ({}, {"full_step": "Lion"}, "--per-parameter, or per_parameter=True, if Lion"),
        ({}, {"is_local": True}, "a larger sync_every"),
        ({"wait_sending_s": 0.1}, {}, "Add servers."),
    ],
)
def test_the_closing_lines(stats, facts, advice, monkeypatch, capsys):
    found = dataclasses.replace(WAITS, **stats)
    monkeypatch.setattr(report.lowlevel, "job", lambda _: SimpleNamespace(sent_bytes=1e8, on_one_host=False))
    kv = SimpleNamespace(stats=lambda: found, gradient_compression=None)
    closing = report._TrainingReport(kv, approximate=False, is_local=False)
    vars(closing).update(facts, gradient_bytes=2e8)
    closing.end()
    waiting, sent, last = capsys.readouterr().err.splitlines()
    assert f"{100 * found.wait_s:.1f} s waiting, {found.wait_s:.0%} of" in waiting
    assert sent.endswith("50.0 MB for 200.0 MB of gradients, and so saved 150.0 MB (75%).")
    assert advice in last
