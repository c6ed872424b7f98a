"""Data-parallel training of PyTorch models, on the store's public API. See docs/training.md."""

from kvstore.training.comm_hook import ddp_comm_hook
from kvstore.training.optimizer import DistributedOptimizer
from kvstore.training.parallel import DistributedDataParallel

__all__ = ["DistributedDataParallel", "DistributedOptimizer", "ddp_comm_hook"]
