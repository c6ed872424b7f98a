"""`diloco={...}` under each framework is a plain loop with `diloco`."""

import importlib

import pytest
import torch
import torch.distributed as dist

from kvstore.distributed import Communicator, diloco
from kvstore.integrations import merge_points
from kvstore.store import lowlevel
from tests.integrations.setting import FRAMEWORKS, as_under_torchrun
from tests.training.harness import adamw, assert_same_on_all_ranks, logged, mlp, with_statistics

OPTIONS = {"sync_every": 3, "fragments": 2, "overlap_steps": 1, "compression": {"type": "qbit", "bits": 8}}
SAVED_STEP, STEPS = 4, 8


def small():
    return importlib.import_module("tests.integrations.small")


def new_task(make=with_statistics):
    torch.manual_seed(0)
    return small().Task(make())


def batches(first=0):
    """This worker's, the same in each epoch of `SAVED_STEP` steps."""
    samples = torch.randn(SAVED_STEP, 2, 4, 8, generator=torch.Generator().manual_seed(dist.get_rank()))
    return [
        dict(zip(("x", "labels"), samples[step % SAVED_STEP], strict=True)) for step in range(first, STEPS)
    ]


def plain_loop(kv, task, data, options=OPTIONS, merges=(SAVED_STEP, STEPS)):
    learner = diloco(adamw(task.parameters()), task, **options, communicator=Communicator(kv))
    states = []
    for step, batch in enumerate(data, 1):
        learner.zero_grad()
        task(**batch)["loss"].backward()
        learner.step()
        if step in merges:
            learner.synchronize()
            states.append({name: one.clone() for name, one in task.state_dict().items()})
    return states


def with_accelerate(kv, task, folder, resume):
    accelerator = small().accelerator(kv, ours={"diloco": OPTIONS})
    model, optimizer = accelerator.prepare(task, adamw(task.parameters()))
    if resume:
        accelerator.load_state(folder)
    for step, batch in enumerate(batches(resume * SAVED_STEP), 1 + resume * SAVED_STEP):
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
        optimizer.zero_grad()
        if step == SAVED_STEP:
            accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    return importlib.import_module("safetensors.torch").load_file(folder / "model.safetensors")


def new_trainer(kv, task, folder, data, options=OPTIONS, **arguments):
    trainer = small().trainer(
        kv,
        task,
        folder,
        len(data),
        ours={"diloco": options},
        optimizer=adamw(task.parameters()),
        max_grad_norm=0,
        lr_scheduler_type="constant",
        **arguments,
    )
    trainer.get_train_dataloader = lambda: torch.utils.data.DataLoader(data, collate_fn=lambda one: one[0])
    return trainer


def with_transformers(kv, task, folder, resume):
    trainer = new_trainer(kv, task, folder, batches(), save_strategy="steps", save_steps=SAVED_STEP)
    trainer.train(str(folder / f"checkpoint-{SAVED_STEP}") if resume else None)
    dist.barrier()
    path = folder / f"checkpoint-{SAVED_STEP}/model.safetensors"
    return importlib.import_module("safetensors.torch").load_file(path)


def with_lightning(kv, task, folder, resume):
    checkpoints = importlib.import_module("lightning.pytorch.callbacks").ModelCheckpoint
    trainer = small().lightning_trainer(
        kv,
        ours={"diloco": OPTIONS},
        max_epochs=2,
        enable_checkpointing=True,
        callbacks=checkpoints(folder, "{epoch}", save_top_k=-1, enable_version_counter=False),
    )
    path = folder / "epoch=0.ckpt"
    trainer.fit(
        small().Module(task, adamw), Batches(batches()[:SAVED_STEP]), ckpt_path=path if resume else None
    )
    return {name.removeprefix("task."): one for name, one in torch.load(path)["state_dict"].items()}


class Batches:
    """Lightning would take a list for several loaders, and would give a `DataLoader` a sampler."""

    def __init__(self, data):
        self._data = data

    def __len__(self):
        return len(self._data)

    def __iter__(self):
        return iter(self._data)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_it_saves_and_ends_with_the_merged_model_and_a_resume_loses_nothing(kv, framework):
    saved, final = plain_loop(kv, new_task(), batches())
    with as_under_torchrun() as folder, logged() as warnings:
        for resume in (False, True):
            found = globals()[f"with_{framework}"](kv, task := new_task(), folder, resume)
            torch.testing.assert_close([found, dict(task.state_dict())], [saved, final], rtol=0, atol=0)
    assert not warnings


def test_trainer_sends_under_a_tenth_of_ddps_bytes_and_evaluates_the_merged_model(kv):
    options, data, evaluated = {"sync_every": 20}, batches() * 12, []
    expected = plain_loop(kv, new_task(mlp), data, options, merges=(50, len(data)))
    task = new_task(mlp)
    task.net.register_forward_hook(
        lambda *_: None if task.training else evaluated.append(task.net[2].weight.clone())
    )
    with as_under_torchrun() as folder:
        trainer = new_trainer(kv, task, folder, data, options, eval_steps=50)
        trainer.args.eval_strategy, trainer.eval_dataset = "steps", small().data(1)
        before = lowlevel.job(kv).sent_bytes
        trainer.train()
    sent = lowlevel.job(kv).sent_bytes - before
    assert 0 < sent <= len(data) * sum(one.nbytes for one in task.parameters()) / 10
    assert evaluated[0].equal(expected[0]["net.2.weight"])
    torch.testing.assert_close(dict(task.state_dict()), expected[1], rtol=0, atol=0)


def train(model, optimizer, accelerator, steps=2):
    for batch in batches()[:steps]:
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
        optimizer.zero_grad()


def prepared(kv, scaled=False):
    accelerator, task = small().accelerator(kv, scaled, {"diloco": {"sync_every": 20}}), new_task(mlp)
    return *accelerator.prepare(task, adamw(task.parameters())), accelerator


def test_accelerate_evaluates_the_merged_model(kv):
    with as_under_torchrun():
        train(*(training := prepared(kv)))
        with torch.no_grad():
            assert_same_on_all_ranks([training[0].eval()(torch.ones(4, 8), torch.ones(4, 8))["loss"]])


@pytest.mark.parametrize("others", ["wait for everyone", "go on", "are busy"])
def test_rank_0_may_save_alone(kv, others):
    with as_under_torchrun() as folder, logged() as warnings, pytest.MonkeyPatch.context() as patch:
        patch.setattr(merge_points, "PATIENCE_S", 0.2 if others == "are busy" else 1000)
        model, _, accelerator = training = prepared(kv)
        train(*training)
        if kv.rank == 0:
            accelerator.save_model(model, folder)
        if others == "go on":
            train(*training, steps=1)
        elif others == "are busy":
            dist.all_reduce(torch.ones(1))
        accelerator.wait_for_everyone()
        assert_same_on_all_ranks(model.parameters())
        saved = importlib.import_module("safetensors.torch").load_file(folder / "model.safetensors")
    is_merged = others == "wait for everyone"
    assert saved["net.0.weight"].equal(model.module.net[0].weight) == is_merged
    assert ["saving without the other workers" in one for one in warnings] == [True] * (
        not is_merged and not kv.rank
    )


def test_weights_that_are_read_at_every_step_are_not_merged_for_that(kv):
    with as_under_torchrun():
        model, _, accelerator = training = prepared(kv)
        sent = []
        for _ in range(4):
            train(*training, steps=1)
            model.state_dict()
            sent.append(lowlevel.job(kv).sent_bytes)
        assert sent[-1] - sent[0] < 1000
        accelerator.wait_for_everyone()


def test_all_workers_skip_a_step_in_which_one_overflows(kv):
    with as_under_torchrun():
        model, optimizer, accelerator = prepared(kv, scaled=True)
        accelerator.backward(model(**batches()[0])["loss"] * (torch.inf if kv.rank else 1))
        optimizer.step()
        assert optimizer.step_was_skipped


def test_uneven_inputs_are_refused(kv):
    with (
        as_under_torchrun(),
        pytest.raises(RuntimeError, match="same number of steps"),
        prepared(kv)[0].join(),
    ):
        pass


@pytest.mark.parametrize(("options", "words"), [(20, "must be a dict"), ({"every": 3}, "argument 'every'")])
def test_a_wrong_argument_is_refused_at_once(kv, options, words):
    with as_under_torchrun(), pytest.raises(TypeError, match=words):
        small().accelerator(kv, ours={"diloco": options})
