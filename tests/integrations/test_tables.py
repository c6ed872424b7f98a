"""A framework clips a table when it is meant to, and never saves a model without its rows."""

import copy

import pytest
import torch
from torch import nn

import kvstore
from tests.integrations.setting import ALWAYS, as_under_torchrun
from tests.integrations.test_as_with_ddp import small
from tests.training.harness import logged

ROWS = range(10)


class Net(nn.Module):
    def __init__(self, kv):
        """Without `kv`, the table is torch's."""
        super().__init__()
        torch.manual_seed(0)
        weight, self.head = torch.randn(len(ROWS), 8), nn.Linear(8, 8)
        if kv is None:
            self.table = nn.Embedding.from_pretrained(weight, freeze=False)
        else:
            self.table = kvstore.Embedding.from_pretrained(weight, freeze=False, kv=kv)

    def forward(self, x):
        return self.head(self.table((x[:, 0].abs() * 100).long() % len(ROWS)))

    def optimizers(self):
        if isinstance(self.table, nn.Embedding):
            sparse = torch.optim.Adagrad(self.table.parameters(), lr=0.5, eps=0.1)
        else:
            sparse = kvstore.TableOptimizer(self.table, "adagrad", lr=0.5, eps=0.1)
        return [torch.optim.SGD(self.head.parameters(), 0.5), sparse]

    def values(self):
        rows = self.table.weight if isinstance(self.table, nn.Embedding) else self.table.read_rows(ROWS)
        return copy.deepcopy([rows.detach(), dict(self.head.state_dict())])


def prepared(kv, net):
    accelerator = small().accelerator(kv)
    return accelerator, *accelerator.prepare(small().Task(net), small().loader(2), *net.optimizers())


def train(accelerator, model, loader, *optimizers, clipped=None):
    norms = []
    for batch in loader:
        accelerator.backward(model(**batch)["loss"])
        if clipped:
            norms.append(accelerator.clip_grad_norm_(clipped(model), ALWAYS))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return norms


CLIPPED = {
    "the dense layer": lambda model: model.module.net.head.parameters(),
    "a list of the dense parameters": lambda model: [p for n, p in model.named_parameters() if "head" in n],
    "the whole model": lambda model: model.parameters(),
    "the table": lambda model: model.module.net.table.parameters(),
}


@pytest.mark.parametrize("what", CLIPPED)
def test_accelerate_clips_what_it_would_with_torchs_embedding(kv, what):
    def script(store):
        net = Net(store)
        return train(*prepared(store, net), clipped=CLIPPED[what]), net.values()

    with as_under_torchrun():
        torch.testing.assert_close(script(kv), script(None))


@pytest.mark.parametrize("clipped", [0, 1], ids=["the dense layer", "the table"])
def test_lightning_clips_for_one_optimizer(kv, clipped):
    class Module(small().Module):
        def training_step(self, batch):
            self.manual_backward(super().training_step(batch))
            self.clip_gradients(self.optimizers()[clipped], ALWAYS, self.algorithm)
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

    def script(store, algorithm="norm"):
        net = Net(store)
        module = Module(small().Task(net), lambda _: net.optimizers())
        module.automatic_optimization, module.algorithm = False, algorithm
        small().lightning_trainer(store).fit(module, small().loader(2))
        return net.values()

    with as_under_torchrun():
        torch.testing.assert_close(script(kv), script(None))
        if clipped:
            with pytest.raises(RuntimeError, match="clip_gradient="):
                script(kv, "value")


@pytest.mark.parametrize("safe_serialization", [True, False])
def test_accelerates_state_has_the_rows_and_their_optimizer_state(kv, safe_serialization):
    with as_under_torchrun() as folder:
        first = prepared(kv, net := Net(kv.scope(f"saved {safe_serialization}")))
        train(*first)
        first[0].save_state(folder, safe_serialization)
        train(*first)
        second = prepared(kv, resumed := Net(kv.scope(f"resumed {safe_serialization}")))
        second[0].wait_for_everyone()
        second[0].load_state(folder)
        train(*second)
    torch.testing.assert_close(resumed.values(), net.values())


def test_a_state_that_was_saved_without_rows_still_loads_and_says_so(kv):
    with as_under_torchrun() as folder, logged() as messages:
        accelerator = small().accelerator(kv)
        accelerator.prepare(task := small().Task(nn.ModuleDict({"head": nn.Linear(8, 8)})))
        accelerator.save_state(folder)
        accelerator.wait_for_everyone()
        task.net["table"] = kvstore.Embedding(4, 2, kv=kv)
        accelerator.load_state(folder)
    assert ["has no rows for the table" in message for message in messages] == [True]


@pytest.mark.parametrize("saver", ["ours", "accelerate", "safetensors", "save_pretrained", "lightning"])
def test_whatever_would_leave_the_rows_out_is_refused(kv, saver):
    import safetensors.torch
    import transformers

    with as_under_torchrun() as folder:
        task, path = small().Task(Net(kv)), folder / str(kv.rank)
        pretrained = transformers.PreTrainedModel(transformers.PretrainedConfig())
        pretrained.task = task

        def with_lightning():
            trainer = small().lightning_trainer(kv)
            trainer.fit(small().Module(task, lambda _: task.net.optimizers()[0]), small().loader(1))
            trainer.strategy.checkpoint_io.save_checkpoint(
                trainer._checkpoint_connector.dump_checkpoint(), path
            )

        save = {
            "ours": lambda: small().accelerator(kv).save_model(task, path),
            "accelerate": lambda: (
                (plain := small().accelerator(None)).prepare(task) and plain.save_state(path)
            ),
            "safetensors": lambda: safetensors.torch.save_model(task, path),
            "save_pretrained": lambda: pretrained.save_pretrained(path),
            "lightning": with_lightning,
        }
        with pytest.raises(TypeError, match=r"the table 'table#\d+'.*kv\.save_checkpoint"):
            save[saver]()
        assert not path.is_file()
        assert not list(path.glob("*.safetensors"))


def test_trainer_refuses_before_it_trains_and_its_advice_can_be_followed(kv):
    import transformers

    class Saving(transformers.TrainerCallback):
        def on_train_end(self, *_, **__):
            scope.save_checkpoint(folder / "whole")

    scope = kv.scope("trainer with a table")
    with as_under_torchrun() as folder:
        task = small().Task(net := Net(scope))
        net.table.requires_grad_(False)
        with pytest.raises(ValueError, match=r"the table at 'net\.table'.*save_strategy=\"no\""):
            small().trainer(scope, task, folder, 1, save_strategy="steps").train()
        trainer = small().trainer(scope, task, folder, 1, callback=Saving())
        trainer.train()
        saved = net.values()
        nn.init.zeros_(net.head.weight)
        scope.load_checkpoint(folder / "whole")
        torch.testing.assert_close(net.values(), saved)
        if kv.rank == 0:
            with pytest.raises(TypeError, match=r"save_model\(\) would leave out the table"):
                trainer.save_model()
