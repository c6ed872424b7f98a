"""The models whose compute is emulated: those of `kvstore bench`, and a small one for FSDP."""

from collections.abc import Iterator

from kvstore.cli.model_shapes import MODELS as BENCH_MODELS
from kvstore.cli.model_shapes import Layer, Shape


def llama() -> Iterator[Layer]:
    """Six blocks of width 384: 55 MB. Each layer is one unit of FSDP, and its gradients are dense."""
    words, width, hidden = 4096, 384, 1024
    yield Layer({"tokens": (words, width)}, width)
    shapes: dict[str, Shape] = dict.fromkeys(("q", "k", "v", "o"), (width, width))
    shapes |= {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    shapes |= dict.fromkeys(("attention_norm", "mlp_norm"), (width,))
    for block in range(6):
        named = {f"block{block}.{name}": shape for name, shape in shapes.items()}
        yield Layer(named, width * (4 * width + 3 * hidden))
    yield Layer({"norm": (width,), "head": (words, width)}, words * width)


MODELS = {**BENCH_MODELS, "llama": llama}
