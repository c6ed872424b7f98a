"""`KVStrategy` and `strategy="kvstore"` in each of Lightning's packages, in Fabric, and in LightningCLI."""

import importlib
import pickle
import sys
from unittest import mock

import pytest
import torch

import kvstore
from tests.integrations.setting import NEVER, as_under_torchrun
from tests.training.harness import adamw, is_pending, logged, mlp

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def strategy_of(how):
    kind = importlib.import_module("kvstore.integrations.lightning").KVStrategy
    return kind(approximate_clipping=True, find_unused_parameters=True) if how == "object" else how


def module_class(package):
    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = mlp()

        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.arange(192.0).sin().view(24, 8), 4)

        def training_step(self, batch):
            self.was_ours = isinstance(self.trainer.model, kvstore.DistributedDataParallel)
            self.was_lazy = is_pending(self.net[0].weight)
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return adamw(self.parameters())

    return Module


@pytest.mark.parametrize("name", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.parametrize("how", ["object", "kvstore"])
def test_a_trainer(kv, name, how):
    def fit(strategy):
        options = {"max_epochs": 1, "enable_checkpointing": False, "gradient_clip_val": NEVER, **QUIET}
        trainer = package.Trainer(accelerator="cpu", devices=2, strategy=strategy, **options)
        assert type(pickle.loads(pickle.dumps(trainer.strategy))) is type(trainer.strategy)
        trainer.fit(module := module_class(package)())
        return module

    strategy, package = strategy_of(how), importlib.import_module(name)
    with as_under_torchrun():
        found, expected = fit(strategy), fit("ddp")
    assert (found.was_ours, found.was_lazy, expected.was_ours) == (True, True, False)
    torch.testing.assert_close(found.state_dict(), expected.state_dict())


@pytest.mark.parametrize(("name", "how"), [("lightning.fabric", "object"), ("lightning_fabric", "kvstore")])
def test_fabric(kv, name, how):
    def train(strategy):
        fabric = importlib.import_module(name).Fabric(accelerator="cpu", devices=2, strategy=strategy)
        fabric.launch()
        torch.manual_seed(kv.rank)
        net = mlp()
        model, optimizer = fabric.setup(net, adamw(net.parameters()))
        for _ in range(3):
            for is_last in (False, True):
                with fabric.no_backward_sync(model, not is_last):
                    fabric.backward(model(torch.randn(4, 8)).square().mean())
            fabric.clip_gradients(model, optimizer, max_norm=NEVER)
            optimizer.step()
            optimizer.zero_grad()
            assert is_pending(net[0].weight) == (strategy != "ddp")
        return net.state_dict()

    with as_under_torchrun(), logged() as warnings:
        torch.testing.assert_close(train(strategy_of(how)), train("ddp"))
    assert not warnings


@pytest.mark.parametrize(
    "flags",
    [
        ["--trainer.strategy=kvstore"],
        [
            "--trainer.strategy=kvstore.integrations.lightning.KVStrategy",
            '--trainer.strategy.diloco={"sync_every": 2}',
            "--trainer.strategy.process_group_backend=gloo",
        ],
    ],
    ids=["name", "class"],
)
def test_lightning_cli(kv, flags):
    strategy_of("object")
    package, cli = map(importlib.import_module, ("lightning.pytorch", "lightning.pytorch.cli"))
    with as_under_torchrun() as folder, mock.patch.object(sys, "argv", ["train.py"]):
        defaults = {"accelerator": "cpu", "devices": 2, "max_epochs": 1, "default_root_dir": folder, **QUIET}
        ran = cli.LightningCLI(module_class(package), trainer_defaults=defaults, args=["fit", *flags])
        assert "kvstore" in (folder / "config.yaml").read_text()
    assert ran.model.was_ours
    assert ran.model.was_lazy == (len(flags) == 1)
