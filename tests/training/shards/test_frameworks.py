"""A sharded model under Accelerate, Trainer, Lightning and Fabric, against one process."""

import contextlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

from kvstore.training.lazy_step import LazyStep
from tests.training.harness import adamw, logged
from tests.training.shards.llama import (
    ALONE,
    BATCH,
    Llama,
    Training,
    mesh,
    shard,
    shared_folder,
    split,
    whole,
)

MAX_NORM, STEPS, SAVED = 0.05, 4, 2


@contextlib.contextmanager
def under_torchrun(kv):
    rank = str(kv.rank)
    variables = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": "4",
        "LOCAL_WORLD_SIZE": "4",
        "GROUP_RANK": "0",
    }
    variables |= {
        "TORCHELASTIC_RUN_ID": "0",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "1",
        "OMP_NUM_THREADS": "1",
    }
    with mock.patch.dict(os.environ, variables), shared_folder(kv) as folder:
        yield folder


@contextlib.contextmanager
def accelerate_with_fsdp2():
    """Accelerate uses FSDP only on accelerators, though nothing in it needs one."""
    from accelerate import DistributedType, ParallelismConfig
    from accelerate.state import AcceleratorState, GradientState, PartialState

    def initialize(state, *args, real=AcceleratorState.__init__, **kwargs):
        real(state, *args, **kwargs)
        if kwargs.get("fsdp_plugin") is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, kwargs["fsdp_plugin"]
            PartialState().distributed_type = DistributedType.FSDP

    with mock.patch.object(AcceleratorState, "__init__", initialize):
        try:
            yield ParallelismConfig(dp_replicate_size=2, dp_shard_size=2)
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


def all_batches():
    return torch.cat([Training(ALONE).batch(step) for step in range(STEPS)])


def own_batch(step):
    return all_batches().chunk(STEPS)[step].chunk(4)[dist.get_rank()]


def new_llama():
    torch.manual_seed(0)
    return Llama()


def assert_trained(net, optimizer):
    assert isinstance(net, FSDPModule)
    assert net.head.weight.device_mesh.size() == 2
    assert optimizer is None or LazyStep.of(optimizer)._independent
    found = {name: whole(one) for name, one in net.state_dict().items()}
    torch.testing.assert_close(found, Training(ALONE).train(range(STEPS), MAX_NORM).outcome()[0])


def accelerated(kv, config, **options):
    from accelerate import FullyShardedDataParallelPlugin

    from kvstore.integrations.accelerate import Accelerator

    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", transformer_cls_names_to_wrap=["Block"]
    )
    accelerator = Accelerator(
        cpu=True,
        fsdp_plugin=plugin,
        parallelism_config=config,
        gradient_accumulation_steps=2,
        kv=kv,
        **options,
    )
    model, optimizer = accelerator.prepare(net := new_llama(), adamw(net.parameters()))

    def train(steps):
        for step in steps:
            for part in own_batch(step).chunk(BATCH):
                with accelerator.accumulate(model):
                    accelerator.backward(model(part))
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
                    optimizer.step()
                    optimizer.zero_grad()

    return accelerator, model, optimizer, train


def test_accelerate_with_accumulation_and_a_resume(kv):
    with under_torchrun(kv) as folder, accelerate_with_fsdp2() as config:
        accelerator, model, optimizer, train = accelerated(kv, config)
        train(range(SAVED))
        accelerator.save_state(folder)
        train([0])
        accelerator.load_state(folder)
        train(range(SAVED, STEPS))
        assert_trained(model, optimizer.optimizer)


def test_accelerate_with_diloco_saves_the_merged_model(kv):
    with under_torchrun(kv) as folder, accelerate_with_fsdp2() as config:
        accelerator, model, _, train = accelerated(kv, config, diloco={"sync_every": 8})

        def replicas_agree():
            found = kv.all_gather_object(model.norm.weight.to_local().tolist())
            return found[:2] == found[2:]

        train(range(SAVED))
        assert not replicas_agree()
        accelerator.save_state(folder)
        assert replicas_agree()


def test_a_resume_that_loses_dilocos_momentum_says_so_once(kv):
    with under_torchrun(kv) as folder, accelerate_with_fsdp2() as config, logged() as lines:
        accelerator, _, _, train = accelerated(kv, config, diloco={"sync_every": 8})
        train(range(SAVED))
        accelerator.save_state(folder)
        train([0])
        assert not [line for line in lines if "outer momentum" in line]
        accelerator.load_state(folder)
        train(range(SAVED, STEPS))
    assert sum("outer momentum" in line for line in lines) == (kv.rank == 0)


def test_trainer_and_a_resume(kv):
    import transformers

    from kvstore.integrations.transformers import Trainer

    class Task(Llama):
        def forward(self, ids):
            return {"loss": super().forward(ids)}

    class InOrder(Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    with under_torchrun(kv) as folder:
        for resume in (None, f"{folder}/checkpoint-{SAVED}"):
            with accelerate_with_fsdp2() as config:
                arguments = transformers.TrainingArguments(
                    folder,
                    max_steps=STEPS,
                    save_steps=SAVED,
                    per_device_train_batch_size=BATCH,
                    max_grad_norm=MAX_NORM,
                    learning_rate=0.01,
                    weight_decay=0.01,
                    adam_epsilon=1e-3,
                    lr_scheduler_type="constant",
                    use_cpu=True,
                    disable_tqdm=True,
                    fsdp=True,
                    fsdp_config={"version": 2, "transformer_layer_cls_to_wrap": ["Block"]},
                    parallelism_config=config,
                )
                torch.manual_seed(0)
                trainer = InOrder(
                    Task(), arguments, train_dataset=[{"ids": one} for one in all_batches()], kv=kv
                )
                trainer.get_decay_parameter_names = lambda model: [
                    name for name, _ in model.named_parameters()
                ]
                trainer.train(resume)
                assert_trained(trainer.model, trainer.optimizer.optimizer)


def lightning_task(parallelize):
    import lightning

    class Task(lightning.LightningModule):
        def configure_model(self):
            if "net" not in self._modules:
                self.net = parallelize(new_llama(), mesh()["shard"])

        def training_step(self, _, number):
            return self.net(own_batch(self.global_step))

        def validation_step(self, *_):
            self.log("loss", self.net(own_batch(0)), batch_size=1)

        def configure_optimizers(self):
            return adamw(self.parameters())

    return Task()


def lightning_trainer(kv, steps):
    import lightning

    from kvstore.integrations.lightning import KVStrategy

    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    return lightning.Trainer(
        accelerator="cpu",
        devices=4,
        strategy=KVStrategy(kv=kv),
        max_steps=steps,
        gradient_clip_val=MAX_NORM,
        **quiet,
    )


def test_lightning_writes_a_whole_checkpoint_and_resumes_from_it(kv):
    with under_torchrun(kv) as folder:
        (trainer := lightning_trainer(kv, SAVED)).fit(lightning_task(shard), range(SAVED))
        trainer.save_checkpoint(path := f"{folder}/saved.ckpt")
        saved = {name.removeprefix("net."): one for name, one in torch.load(path)["state_dict"].items()}
        torch.testing.assert_close(saved, Training(ALONE).train(range(SAVED), MAX_NORM).outcome()[0])
        (trainer := lightning_trainer(kv, STEPS)).fit(
            task := lightning_task(shard), range(SAVED), ckpt_path=path
        )
        trainer.validate(task, range(1), verbose=False)
        assert_trained(task.net, None)


def test_lightning_refuses_tensor_parallelism(kv):
    with (
        under_torchrun(kv),
        pytest.raises(ValueError, match="tensor parallelism cannot be used with a framework"),
    ):
        lightning_trainer(kv, 1).fit(lightning_task(split), range(1))


def test_fabric_and_a_resume(kv):
    import lightning

    from kvstore.integrations.lightning import KVStrategy

    with under_torchrun(kv) as folder:
        (fabric := lightning.Fabric(accelerator="cpu", devices=4, strategy=KVStrategy(kv=kv))).launch()
        for steps in (range(SAVED), range(SAVED, STEPS)):
            net = shard(new_llama(), mesh()["shard"])
            model, optimizer = fabric.setup(net, inner := adamw(net.parameters()))
            state = {"model": model, "optimizer": optimizer}
            if steps.start:
                fabric.load(f"{folder}/saved.ckpt", state)
            for step in steps:
                fabric.backward(model(own_batch(step)))
                fabric.clip_gradients(model, optimizer, max_norm=MAX_NORM)
                optimizer.step()
                optimizer.zero_grad()
            fabric.save(f"{folder}/saved.ckpt", state)
        assert_trained(net, inner)
