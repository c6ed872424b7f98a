"""DiLoCo and CNTK's distributed learners, for slow links. See docs/slow-links.md."""

from kvstore.distributed.block_momentum import block_momentum_distributed_learner
from kvstore.distributed.communicator import Communicator, WorkerDescriptor, mpi_communicator
from kvstore.distributed.data_parallel import data_parallel_distributed_learner
from kvstore.distributed.learner import DistributedLearner
from kvstore.distributed.streaming import DiLoCo, diloco

__all__ = [
    "Communicator",
    "DiLoCo",
    "DistributedLearner",
    "WorkerDescriptor",
    "block_momentum_distributed_learner",
    "data_parallel_distributed_learner",
    "diloco",
    "mpi_communicator",
]
