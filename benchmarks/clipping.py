"""Fine-tune a pretrained transformer with exact and with approximate clipping, and compare the two.

kvserver launch --workers 2 -- python -m benchmarks.clipping

It downloads the model. The text is the part of Python's language reference that ships with the interpreter.
"""

import argparse
import math
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers
from torch import Tensor

import kvstore

MODEL = "distilbert/distilgpt2"
CONTEXT, BATCH, HELD_OUT = 64, 2, 64
MAX_NORM, LEARNING_RATE = 1.0, 5e-5  # The defaults of transformers' Trainer.


def text_windows(name: str) -> Tensor:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False).input_ids)
    return tokens.unfold(0, CONTEXT, CONTEXT)


def fine_tune(kv: kvstore.KVStore, name: str, windows: Tensor, steps: int, approximate: bool) -> str:
    net = transformers.AutoModelForCausalLM.from_pretrained(name).train()
    model = kvstore.DistributedDataParallel(net, kv)
    optimizer = kvstore.DistributedOptimizer(torch.optim.AdamW(net.parameters(), fused=True), model)
    torch.manual_seed(kv.rank)
    kv.stats(reset=True)
    errors, fired = [], 0
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / steps)
        batch = windows[torch.randint(HELD_OUT, len(windows), (BATCH,))]
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        norm = model.clip_grad_norm_(MAX_NORM, approximate=approximate)
        optimizer.step()
        # The clipped means are left in `.grad`. Summed in float32, their norm would be less exact than ours.
        squares = sum(np.square(p.grad.numpy()).sum(dtype=np.float64) for p in net.parameters())
        true_norm = math.sqrt(squares) / min(1, MAX_NORM / norm.item())
        errors.append(abs(norm.item() / true_norm - 1))
        fired += true_norm > MAX_NORM
    with torch.no_grad():
        loss = np.mean([net.eval()(some, labels=some).loss.item() for some in windows[:HELD_OUT].split(8)])
    return (
        f"approximate={approximate}: held-out loss {loss:.4f}; of {steps} steps, {fired} clipped and "
        f"{kv.stats().clip_waits} waited; the norm's error: median {np.median(errors):.2%}, "
        f"largest {max(errors):.2%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    windows = text_windows(arguments.model)
    with kvstore.create() as kv:
        for approximate in (False, True):
            line = fine_tune(kv, arguments.model, windows, arguments.steps, approximate)
            if kv.is_main:
                print(line, flush=True)


if __name__ == "__main__":
    main()
