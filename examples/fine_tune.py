"""Fine-tune distilgpt2 on a text file with the Trainer of transformers. The import of Trainer is the change.

torchrun --nproc-per-node 2 examples/fine_tune.py [--text FILE]

It needs `pip install 'kvserver[transformers]'`, and downloads 350 MB. The default text is the part of
Python's language reference that ships with the interpreter.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from kvstore.integrations.transformers import Trainer

CONTEXT = 64
HELD_OUT_WINDOWS = 16


def load_windows(path: Path | None, model: str) -> list[dict[str, torch.Tensor]]:
    try:
        text = "\n".join(topics.values()) if path is None else path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"cannot read {path} as UTF-8 text: {error}") from None
    tokens = AutoTokenizer.from_pretrained(model)(text, verbose=False).input_ids
    if len(tokens) < (needed := 2 * HELD_OUT_WINDOWS * CONTEXT):
        raise SystemExit(f"the text has {len(tokens)} tokens, and this script needs {needed}")
    windows = torch.tensor(tokens).unfold(0, CONTEXT, CONTEXT)
    return [{"input_ids": window, "labels": window} for window in windows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--text", type=Path, help="the file to learn from; every worker needs a copy")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", default="fine-tuned", help="the folder for the checkpoints")
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint")
    arguments = parser.parse_args()

    windows = load_windows(arguments.text, arguments.model)
    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(arguments.model),
        TrainingArguments(
            arguments.output,
            max_steps=arguments.steps,
            per_device_train_batch_size=2,
            eval_strategy="steps",
            eval_steps=10,
            eval_on_start=True,
            logging_steps=10,
            use_cpu=not torch.cuda.is_available(),
        ),
        train_dataset=windows[HELD_OUT_WINDOWS:],
        eval_dataset=windows[:HELD_OUT_WINDOWS],
        approximate_clipping=True,  # In fine-tuning, clipping fires at nearly every step.
    )
    trainer.train(resume_from_checkpoint=arguments.resume)


if __name__ == "__main__":
    main()
