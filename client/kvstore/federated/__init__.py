"""Federated training across sites: trainers, aggregators, and the tasklets that make up their loops.

See docs/federated.md.
"""

from kvstore.federated.middle import MiddleAggregator
from kvstore.federated.tasklets import Composer, Loop, Tasklet
from kvstore.federated.top import TopAggregator
from kvstore.federated.trainer import Trainer

__all__ = ["Composer", "Loop", "MiddleAggregator", "Tasklet", "TopAggregator", "Trainer"]
