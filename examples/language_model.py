"""Train a small transformer to predict the next byte of a text file.

kvserver launch --workers 2 --servers 2 -- python examples/language_model.py [--text FILE]

It has tied embeddings, AdamW, warm-up, gradient accumulation and clipping. The default text is the part of
Python's language reference that ships with the interpreter.
"""

import argparse
import contextlib
import math
import time
from pathlib import Path

import resuming
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import kvstore

SYMBOLS = 256  # Bytes, so that any language in any encoding will do.
HEAD_WIDTH = 32
HELD_OUT_SHARE = 0.05


class LanguageModel(nn.Module):
    def __init__(self, width: int, layers: int, context: int) -> None:
        super().__init__()
        self.symbols = nn.Embedding(SYMBOLS, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, width // HEAD_WIDTH, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, SYMBOLS, bias=False)
        self.head.weight = self.symbols.weight
        for table in (self.symbols, self.positions):
            nn.init.normal_(table.weight, std=0.05)

    def forward(self, text: Tensor) -> Tensor:
        length = text.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, device=text.device)
        hidden = self.symbols(text) + self.positions.weight[:length]
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        logits: Tensor = self.head(self.norm(hidden))
        return logits


def next_byte_loss(model: nn.Module, windows: Tensor) -> Tensor:
    windows = windows.long()
    return cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def load_windows(path: Path | None, context: int, held_out_windows: int = 64) -> tuple[Tensor, Tensor]:
    """Every window of the training text, as views, and some windows of the held-out end."""
    if path is None:
        from pydoc_data.topics import topics

        content = "\n".join(topics.values()).encode()
    else:
        try:
            content = path.read_bytes()
        except OSError as error:
            raise SystemExit(f"cannot read {path}: {error.strerror}") from None
    window = context + 1
    if len(content) < 2 * window:
        raise SystemExit(f"the text has {len(content)} bytes, and --context {context} needs {2 * window}")
    text = torch.frombuffer(bytearray(content), dtype=torch.uint8)
    cut = len(text) - max(window, int(len(text) * HELD_OUT_SHARE))
    return text[:cut].unfold(0, window, 1), text[cut:].unfold(0, window, window)[:held_out_windows]


def rate_factor(step: int, warm_up: int, steps: int) -> float:
    """A linear warm-up, then half a cosine down to a tenth."""
    if step < warm_up:
        return (step + 1) / warm_up
    return 0.55 + 0.45 * math.cos(math.pi * (step - warm_up) / max(1, steps - warm_up))


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--text", type=Path, help="the file to learn from; every worker needs a copy")
    for flag, kind, default, meaning in (
        ("--steps", positive, 300, "optimizer steps"),
        ("--batch-size", positive, 8, "windows in one forward pass of one worker"),
        ("--accumulate", positive, 2, "forward passes in one step"),
        ("--context", positive, 64, "bytes in a window"),
        ("--width", positive, 128, f"a multiple of {HEAD_WIDTH}"),
        ("--layers", positive, 2, "transformer blocks"),
        ("--lr", float, 5e-3, "the highest learning rate"),
        ("--warm-up", int, 30, "steps until it is reached"),
        ("--clip", float, 1.0, "the largest gradient norm; 0 for no clipping"),
        ("--log-every", positive, 25, "steps between two lines of progress"),
        ("--seed", int, 0, "for the weights and the choice of windows"),
    ):
        parser.add_argument(flag, type=kind, default=default, help=f"{meaning} (default: {default})")
    resuming.add_arguments(parser)
    arguments = parser.parse_args()
    if arguments.width % HEAD_WIDTH:
        parser.error(f"--width must be a multiple of {HEAD_WIDTH}, got {arguments.width}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    windows, held_out = load_windows(arguments.text, arguments.context)
    torch.manual_seed(arguments.seed)
    net = LanguageModel(arguments.width, arguments.layers, arguments.context)
    groups = [
        {"params": [p for p in net.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in net.parameters() if p.dim() <= 1], "weight_decay": 0.0},
    ]
    adamw = torch.optim.AdamW(groups, arguments.lr, betas=(0.9, 0.95))

    model = kvstore.DistributedDataParallel(net)
    optimizer = kvstore.DistributedOptimizer(adamw, model)

    kv = model.kv
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: rate_factor(step, arguments.warm_up, arguments.steps)
    )
    run = resuming.Run(kv, arguments, scheduler=scheduler)
    started = time.monotonic()
    for done in run.steps(arguments.steps):
        step = done + 1
        # A checkpoint holds only the main worker's state, so each worker's windows follow from the step.
        sampler = torch.Generator().manual_seed(hash((arguments.seed, step, kv.rank)))
        optimizer.zero_grad()
        step_loss = torch.zeros(())
        for remaining in reversed(range(arguments.accumulate)):
            batch = windows[torch.randint(len(windows), (arguments.batch_size,), generator=sampler)]
            with model.no_sync() if remaining else contextlib.nullcontext():
                loss = next_byte_loss(model, batch) / arguments.accumulate
                loss.backward()
            step_loss += loss.detach()
        if arguments.clip > 0:
            model.clip_grad_norm_(arguments.clip)
        optimizer.step()
        scheduler.step()

        if step % arguments.log_every == 0 or step == arguments.steps:
            kv.all_reduce(step_loss, op="mean")
            if kv.is_main:
                with torch.no_grad():
                    held_out_loss = next_byte_loss(model, held_out)
                print(
                    f"step {step:4}/{arguments.steps}  loss {step_loss:.3f}"
                    f"  held-out loss {held_out_loss:.3f}  {time.monotonic() - started:5.1f} s",
                    flush=True,
                )


if __name__ == "__main__":
    main()
