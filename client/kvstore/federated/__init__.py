"""Training across sites: trainers, the aggregators above them, and the tasklets that all are made of.

See docs/federated.md.
"""

from kvstore.federated.tasklets import Composer, Loop, Tasklet

__all__ = ["Composer", "Loop", "Tasklet"]
