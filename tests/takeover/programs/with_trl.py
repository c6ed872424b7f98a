"""TRL's `SFTTrainer` on a tiny model: `with_trl.py FOLDER`."""

import os
import sys

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

torch.manual_seed(0)
words = Tokenizer(models.WordLevel({str(number): number for number in range(100)}, unk_token="0"))
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1", pad_token="0")
config = LlamaConfig(
    vocab_size=100, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
)
arguments = SFTConfig(
    sys.argv[1],
    use_cpu=True,
    bf16=False,
    ddp_backend="gloo",
    max_steps=4,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    learning_rate=0.01,
    adam_epsilon=1e-3,
    save_strategy="no",
    disable_tqdm=True,
)
data = Dataset.from_dict({"input_ids": torch.randint(2, 100, (32, 8)).tolist()})
trainer = SFTTrainer(LlamaForCausalLM(config), arguments, train_dataset=data, processing_class=tokenizer)
trainer.train()
if trainer.is_world_process_zero():
    torch.save({"model": trainer.model.state_dict()}, os.path.join(sys.argv[1], "ckpt.pt"))
trainer.accelerator.end_training()
