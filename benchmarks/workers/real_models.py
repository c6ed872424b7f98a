"""Models that are really computed. Each maps a batch of random tokens to its loss."""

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
        self._device = torch.device("cpu")

    def placed(self, device: torch.device) -> "RealModel":
        self._device = device
        return self.to(device)

    def forward(self, tokens: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.layers(tokens).flatten(0, 1), tokens.roll(1, 1).flatten())

    def batch(self) -> Tensor:
        return torch.randint(VOCABULARY, self._batch_shape, device=self._device)

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def transformer(width: int, depth: int, batch_shape: tuple[int, int]) -> RealModel:
    sizes = width, width // 64, 4 * width
    blocks = [nn.TransformerEncoderLayer(*sizes, dropout=0, batch_first=True) for _ in range(depth)]
    return RealModel(width, nn.Sequential(*blocks), batch_shape)


def mlp(width: int, depth: int) -> RealModel:
    """On batches so small that parameters, not activations, fill the memory."""
    layers = chain.from_iterable((nn.Linear(width, width), nn.ReLU()) for _ in range(depth))
    return RealModel(width, nn.Sequential(*layers), (1, 8))


def normed_mlp(width: int, depth: int) -> RealModel:
    layers = chain.from_iterable((nn.Linear(width, width), nn.LayerNorm(width)) for _ in range(depth))
    return RealModel(width, nn.Sequential(*layers), (1, 8))


REAL_MODELS: dict[str, Callable[[], RealModel]] = {
    "transformer": lambda: transformer(256, 4, (4, 128)),  # 3.3 million parameters in 51 tensors.
    "large-transformer": lambda: transformer(768, 12, (32, 512)),  # 85 million.
    "large-mlp": lambda: mlp(1024, 24),  # 103 MB.
    "small-mlp": lambda: mlp(128, 4),
    "normed-mlp": lambda: normed_mlp(96, 40),  # 163 small tensors.
    "deep-mlp": lambda: mlp(32, 250),  # 503 small tensors.
}
