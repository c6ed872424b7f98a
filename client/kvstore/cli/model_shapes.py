"""The parameter shapes and multiply-add counts of well-known models, layer by layer in forward order."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

Shape = tuple[int, ...]


class Layer(NamedTuple):
    parameters: dict[str, Shape]  # A name that recurs in a later layer is a tied parameter.
    multiply_adds: int  # Of the forward pass, for one sample.


def _layer(name: str, weight: Shape, multiply_adds: int, *, bias: bool = True) -> Layer:
    parameters = {f"{name}.weight": weight}
    if bias:
        parameters[f"{name}.bias"] = weight[:1]
    return Layer(parameters, multiply_adds)


def _linear(name: str, inputs: int, outputs: int, positions: int = 1) -> Layer:
    return _layer(name, (outputs, inputs), inputs * outputs * positions)


def _norm(name: str, channels: int, positions: int) -> Layer:
    return _layer(name, (channels,), channels * positions)


def _conv(name: str, inputs: int, outputs: int, kernel: int, side: int, *, bias: bool = True) -> Layer:
    """A convolution whose output is `side` pixels square."""
    return _layer(name, (outputs, inputs, kernel, kernel), outputs * inputs * (kernel * side) ** 2, bias=bias)


def _conv_and_norm(name: str, inputs: int, outputs: int, kernel: int, side: int) -> Iterator[Layer]:
    yield _conv(f"{name}.conv", inputs, outputs, kernel, side, bias=False)
    yield _norm(f"{name}.norm", outputs, side**2)


def resnet50() -> Iterator[Layer]:
    """On images of 224 pixels square, with the stride on each stage's 3×3 convolution."""
    yield from _conv_and_norm("stem", 3, 64, 7, 112)
    channels, side_before = 64, 56
    for stage, blocks in enumerate((3, 4, 6, 3)):
        width, side = 64 << stage, 56 >> stage
        for block in range(blocks):
            name = f"stage{stage}.{block}"
            yield from _conv_and_norm(f"{name}.reduce", channels, width, 1, side_before)
            yield from _conv_and_norm(f"{name}.middle", width, width, 3, side)
            yield from _conv_and_norm(f"{name}.expand", width, 4 * width, 1, side)
            if block == 0:
                yield from _conv_and_norm(f"{name}.shortcut", channels, 4 * width, 1, side)
            channels, side_before = 4 * width, side
    yield _linear("head", channels, 1000)


def vgg19() -> Iterator[Layer]:
    """On images of 224 pixels square."""
    channels = 3
    for stage, (width, depth) in enumerate(((64, 2), (128, 2), (256, 4), (512, 4), (512, 4))):
        for index in range(depth):
            yield _conv(f"stage{stage}.{index}", channels, width, 3, 224 >> stage)
            channels = width
    yield _linear("dense0", channels * 7 * 7, 4096)
    yield _linear("dense1", 4096, 4096)
    yield _linear("head", 4096, 1000)


def gpt2() -> Iterator[Layer]:
    """GPT-2 small on 1,024 tokens. The head is tied to the token embedding."""
    vocabulary, width, tokens = 50257, 768, 1024
    yield _layer("tokens", (vocabulary, width), 0, bias=False)
    yield _layer("positions", (tokens, width), tokens * width, bias=False)
    for block in range(12):
        name = f"block{block}"
        yield _norm(f"{name}.attention_norm", width, tokens)
        yield _linear(f"{name}.query_key_value", width, 3 * width, tokens)
        yield Layer({}, 2 * tokens * tokens * width)  # Attention itself.
        yield _linear(f"{name}.attention_out", width, width, tokens)
        yield _norm(f"{name}.mlp_norm", width, tokens)
        yield _linear(f"{name}.mlp_in", width, 4 * width, tokens)
        yield _linear(f"{name}.mlp_out", 4 * width, width, tokens)
    yield _norm("final_norm", width, tokens)
    yield _layer("tokens", (vocabulary, width), vocabulary * width * tokens, bias=False)


MODELS: dict[str, Callable[[], Iterator[Layer]]] = {"resnet50": resnet50, "vgg19": vgg19, "gpt2": gpt2}


def parameter_shapes(layers: Iterable[Layer]) -> dict[str, Shape]:
    """Each parameter once, in order of first use."""
    return {name: shape for layer in layers for name, shape in layer.parameters.items()}
