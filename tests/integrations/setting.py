"""What a script needs under any framework: a tiny transformer, its data, and a torchrun-like environment."""

import collections
import contextlib
import dataclasses
import functools
import os
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from kvstore.training import lazy
from kvstore.training.exchange import gradients

FRAMEWORKS = ["transformers", "accelerate", "lightning"]
WORDS, CONTEXT, BATCH = 2000, 8, 2
STEPS, SAVED_STEP = 6, 3
NEVER, ALWAYS = 1000.0, 0.05  # Limits for the norm, by how often clipping fires.
ADAMW = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.0}


@dataclasses.dataclass(frozen=True)
class Setting:
    """Each framework's script is `train(setting, kv, folder, resume=None)`. Without `kv`, it uses DDP.

    It saves at `SAVED_STEP`, and returns an `Outcome`.
    """

    family: str = "gpt2"
    lora: bool = False
    max_norm: float = ALWAYS
    approximate: bool = False
    accumulate: int = 2
    precision: str = "no"
    compiled: bool = False

    def model(self):
        import transformers

        torch.manual_seed(0)
        shared = {"vocab_size": WORDS, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
        if self.family == "gpt2":
            no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
            config = transformers.GPT2Config(
                n_embd=32, n_layer=2, n_head=2, n_positions=CONTEXT, **no_dropout, **shared
            )
        else:
            config = transformers.LlamaConfig(
                hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2, **shared
            )
        net = transformers.AutoModelForCausalLM.from_config(config)
        if self.lora:
            import peft

            net = peft.get_peft_model(net, peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=32))
        return net

    def data(self):
        """An epoch ends at `SAVED_STEP`."""
        count = SAVED_STEP * self.accumulate * BATCH * dist.get_world_size()
        texts = torch.randint(WORDS, (count, CONTEXT), generator=torch.Generator().manual_seed(1))
        return [{"input_ids": text, "labels": text} for text in texts]

    def options(self, kv):
        return {"kv": kv, "approximate_clipping": self.approximate}


@dataclasses.dataclass
class Outcome:
    weights: dict
    logs: list
    checkpoint: Path
    early_starts: list
    """See `watch_forward_passes`."""


def watch_forward_passes(net):
    """Returns a list of whether each training pass began before any update of the last step was applied."""
    found = []

    def note(module, _):
        if module.training:
            guards = [lazy.watcher_of(one) for one in module.parameters() if one.requires_grad]
            found.append(all(guard and guard.transfer.update for guard in guards))

    net.register_forward_pre_hook(note)
    return found


@contextlib.contextmanager
def as_under_torchrun():
    """Yields a folder that all workers share. An update is applied only if something waits for it."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "OMP_NUM_THREADS": "1"}
    variables["ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION"] = "1"
    with (
        mock.patch.dict(os.environ, variables, HF_HUB_OFFLINE="1"),
        mock.patch.object(gradients, "deque", functools.partial(collections.deque, maxlen=0)),
        tempfile.TemporaryDirectory() as own,
    ):
        dist.broadcast_object_list(folders := [own])
        yield Path(folders[0])
        dist.barrier()


def forget_accelerators():
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
