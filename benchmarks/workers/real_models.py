"""Models that are really computed, on the CPU. Each maps a batch of random tokens to its loss."""

from collections.abc import Callable
from itertools import chain

import torch
from torch import Tensor, nn

VOCABULARY = 256


class RealModel(nn.Module):
    def __init__(self, width: int, body: nn.Module, batch_shape: tuple[int, int]) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(VOCABULARY, width), body, nn.Linear(width, VOCABULARY))
        self._batch_shape = batch_shape

    def forward(self, tokens: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.layers(tokens).flatten(0, 1), tokens.roll(1, 1).flatten())

    def batch(self) -> Tensor:
        return torch.randint(VOCABULARY, self._batch_shape)

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def transformer() -> RealModel:
    """3.3 million parameters in 51 tensors, on 4 sequences of 128 tokens."""
    blocks = [nn.TransformerEncoderLayer(256, 4, 1024, dropout=0, batch_first=True) for _ in range(4)]
    return RealModel(256, nn.Sequential(*blocks), (4, 128))


def mlp(width: int, depth: int) -> RealModel:
    """On batches so small that parameters, not activations, fill the memory."""
    layers = chain.from_iterable((nn.Linear(width, width), nn.ReLU()) for _ in range(depth))
    return RealModel(width, nn.Sequential(*layers), (1, 8))


REAL_MODELS: dict[str, Callable[[], RealModel]] = {
    "transformer": transformer,
    "large-mlp": lambda: mlp(1024, 24),  # 103 MB.
    "small-mlp": lambda: mlp(128, 4),
}
