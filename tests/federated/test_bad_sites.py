"""A site whose update is not finite is left out of the round, and named."""

import math

import pytest
import torch

from kvstore.federated import TopAggregator, Trainer
from tests.federated.roles import ANY_PORT, Point, Remote, start_middle
from tests.jobs import logged


def model():
    point = Point()
    point.register_buffer("mean", torch.zeros(1))
    point.register_buffer("mask", torch.tensor([0, -math.inf]))
    return point


@pytest.mark.parametrize(
    ("name", "value", "options"),
    [("mean", math.nan, {}), ("w", math.inf, {}), ("w", 1e5, {"compression": {"type": "fp16"}})],
    ids=["a buffer", "a parameter", "too large for float16"],
)
@pytest.mark.parametrize("tiers", [1, 2])
def test_the_global_model_and_its_checkpoint_stay_finite(site, tmp_path, name, value, options, tiers):
    def top(line):
        lines, aggregator = logged(), TopAggregator(model(), ANY_PORT, 2, 1, checkpoint=tmp_path, **options)
        line.say(aggregator.listen())
        aggregator.run()
        return {name: one.tolist() for name, one in aggregator.model.state_dict().items()}, lines

    def start_trainer(address, name, value):
        class Setter(Trainer):
            def train(self):
                getattr(self.model, name).data.fill_(value)
                return 1

        return Remote(site, lambda _: Setter(model(), address).run())

    address = (remote := Remote(site, top)).hear()
    middle = start_middle(site, address) if tiers == 2 else None
    start_trainer(address, "w", 3)
    bad = start_trainer(middle.address if middle else address, name, value)
    state, lines = remote.result()
    assert state == {"w": [3], "mean": [0], "mask": [0, -math.inf]}
    # Only the middle aggregator's own push to the top is compressed.
    culprit = middle if middle and options else bad
    assert [
        line
        for line in lines
        if f"leaves out the update of pid {culprit.pid} " in line and repr(name) in line
    ]
