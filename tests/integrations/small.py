"""Each framework, set up around a small network of `tests.training.harness`. Without `kv`, it uses DDP."""

import accelerate
import lightning
import torch
import transformers
from accelerate.state import AcceleratorState
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.nn.functional import mse_loss

from kvstore.integrations.accelerate import Accelerator
from kvstore.integrations.lightning import KVStrategy
from kvstore.integrations.transformers import Trainer
from tests.integrations.setting import forget_accelerators

BATCH = 4


class Task(nn.Module):
    """Returns `adjust(loss)`, always computed in float32."""

    def __init__(self, net, adjust=lambda loss: loss):
        super().__init__()
        self.net, self._adjust = net, adjust
        self.register_state_dict_post_hook(_untie)

    def forward(self, x, labels):
        with torch.autocast("cpu", enabled=False):
            return {"loss": self._adjust(mse_loss(self.net(x), labels))}


def _untie(module, state, prefix, _):
    """safetensors takes only contiguous tensors that share no memory."""
    state.update({name: one.clone(memory_format=torch.contiguous_format) for name, one in state.items()})


def data(batches):
    """That many for each of two workers."""
    samples = torch.randn(2 * batches * BATCH, 2, 8, generator=torch.Generator().manual_seed(0))
    return [{"x": x, "labels": labels} for x, labels in samples]


def loader(batches):
    return torch.utils.data.DataLoader(data(batches), BATCH)


def _scaler():
    return torch.amp.GradScaler("cpu", 1024, growth_interval=3)


def _scale_losses(accelerator):
    """Accelerate makes a scaler only on a GPU."""
    accelerator.native_amp, accelerator.scaler = True, _scaler()
    AcceleratorState._shared_state["_mixed_precision"] = "fp16"


def accelerator(kv, scaled=False, ours=None, **options):
    forget_accelerators()
    kind, ours = (accelerate.Accelerator, {}) if kv is None else (Accelerator, {"kv": kv, **(ours or {})})
    made = kind(cpu=True, **ours, **options)
    if scaled:
        _scale_losses(made)
    return made


def trainer(kv, task, folder, steps, scaled=False, ours=None, optimizer=None, callback=None, **options):
    forget_accelerators()
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        max_steps=steps,
        per_device_train_batch_size=BATCH,
        disable_tqdm=True,
        **{"save_strategy": "no", "logging_strategy": "no", **options},
    )
    kind, ours = (transformers.Trainer, {}) if kv is None else (Trainer, {"kv": kv, **(ours or {})})
    made = kind(task, arguments, train_dataset=data(4), optimizers=(optimizer, None), **ours)
    made.remove_callback(transformers.PrinterCallback)
    if callback:
        made.add_callback(callback)
    if scaled:
        _scale_losses(made.accelerator)
    return made


class Module(lightning.LightningModule):
    def __init__(self, task, make_optimizers):
        super().__init__()
        self.task, self._make_optimizers = task, make_optimizers

    def training_step(self, batch):
        return self.task(**batch)["loss"]

    def configure_optimizers(self):
        return self._make_optimizers(self.parameters())


def lightning_trainer(kv, scaled=False, ours=None, **options):
    return lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=DDPStrategy() if kv is None else KVStrategy(kv=kv, **(ours or {})),
        plugins=MixedPrecision("16-mixed", "cpu", _scaler()) if scaled else options.pop("plugins", None),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"max_epochs": 1, "enable_checkpointing": False, **options},
    )
