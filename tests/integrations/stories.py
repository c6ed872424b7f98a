"""A seeded random script for each framework. Each takes a `Story`, and adds to what that has seen."""

import math
import random

import torch
import transformers
from accelerate.optimizer import AcceleratedOptimizer

from tests.integrations import small
from tests.training import habits
from tests.training.harness import Run

STEPS = 4


class Story:
    """The choices that all frameworks share. Both ranks, and both libraries, make the same ones."""

    def __init__(self, seed, kv, folder):
        self.kv, self.folder, self.choose = kv, folder, random.Random(seed)
        self.log, self.seen, self.saves = [], [], []
        choice = self.choose.choice
        run, net = Run(kv), choice(habits.MODELS)()
        self.script, self.task = habits.Script(run, net, net, None, []), small.Task(net, self._adjust)
        self._kinds = [choice(habits.OPTIMIZERS + 2 * habits.FUSED) for _ in range(choice([1, 1, 2]))]
        self.two, self.scaled = len(self._kinds) == 2, choice([False, True])
        self.accumulate, self.max_norm = choice([1, 1, 2, 3]), choice([0, 0.05, 1, 1000])
        self.passes_until_out_of_memory = math.inf
        self.log.append({name: vars(self)[name] for name in ("two", "scaled", "accumulate", "max_norm")})

    def happens(self, chance, what):
        if found := self.choose.random() < chance:
            self.log.append(what)
        return found

    def new_optimizers(self):
        parameters = list(self.script.net.parameters())
        parts = [parameters[1:], parameters[:1]] if self.two else [parameters]
        self.optimizers = [kind(part) for kind, part in zip(self._kinds, parts, strict=True)]
        self.script.optimizer = self.optimizers[0]
        return self.optimizers

    def new_save(self, name):
        self.saves.append(str(self.folder / name))
        return self.saves[-1]

    def before_step(self):
        self.script.perhaps(self.choose, self.log, 0.2, habits.BEFORE_STEP)

    def after_step(self):
        self.log.append("STEP")
        self.seen.append(self.script.between_steps(self.choose, self.log))
        self.seen.append([group["lr"] for one in self.optimizers for group in one.param_groups])

    def note_outcome(self):
        states = [list(one.state_dict()["state"].values()) for one in self.optimizers]
        self.seen.append(habits.snapshot([dict(self.task.state_dict()), states]))

    def _adjust(self, loss):
        self.passes_until_out_of_memory -= 1
        if self.passes_until_out_of_memory == 0:
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        self.seen.append(loss.item())
        overflows = self.scaled and self.happens(0.15, "overflow")
        return loss * math.inf if overflows and self.choose.choice([0, 1]) == self.script.run.rank else loss


def with_accelerate(story):
    accelerator = small.accelerator(story.kv, story.scaled, gradient_accumulation_steps=story.accumulate)
    own = story.new_optimizers()
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(one, 0.9) for one in own]
    if story.happens(0.5, "the model first"):
        model, *optimizers = accelerator.prepare(story.task, *own)
    else:
        *optimizers, model = accelerator.prepare(*own, story.task)
    loader, *schedulers = accelerator.prepare(small.loader(STEPS * story.accumulate), *schedulers)
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch)["loss"])
            if accelerator.sync_gradients:
                story.before_step()
                if story.max_norm:
                    norm = accelerator.clip_grad_norm_(model.parameters(), story.max_norm)
            for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        if not accelerator.sync_gradients:
            continue
        story.after_step()
        story.seen.append([one.step_was_skipped for one in optimizers])
        if story.max_norm and story.happens(0.3, "read the norm"):
            story.seen.append(norm.item())
        if story.happens(0.3, "save"):
            accelerator.save_state(story.new_save(str(len(story.saves))))
            accelerator.wait_for_everyone()
        elif story.saves and story.happens(0.4, "roll back"):
            accelerator.load_state(story.choose.choice(story.saves))
        elif story.happens(0.15, "prepare again"):
            accelerator.free_memory()
            model, *optimizers = accelerator.prepare(model, *optimizers)
            story.saves.clear()
    story.note_outcome()


class _Callback(transformers.TrainerCallback):
    def __init__(self, story):
        self._story = story

    def on_pre_optimizer_step(self, *_, **__):
        self._story.before_step()

    def on_optimizer_step(self, *_, optimizer, **__):
        for second in self._story.optimizers[1:]:  # Trainer knows only one.
            AcceleratedOptimizer(second, False, optimizer.scaler).step()

    def on_step_end(self, _, state, control, **__):
        story = self._story
        story.after_step()
        control.should_log = story.happens(0.3, "log")
        if state.global_step < STEPS and story.happens(0.4, "save"):
            control.should_save = bool(story.new_save(f"checkpoint-{state.global_step}"))


def with_transformers(story):
    def new_trainer():
        return small.trainer(
            story.kv,
            story.task,
            story.folder,
            STEPS,
            story.scaled,
            optimizer=story.new_optimizers()[0],
            callback=_Callback(story),
            gradient_accumulation_steps=story.accumulate,
            max_grad_norm=story.max_norm,
            auto_find_batch_size=shrinks,
        )

    if shrinks := story.happens(0.2, "auto_find_batch_size"):
        story.passes_until_out_of_memory = 1 + story.choose.randrange(2) * story.accumulate
    (trainer := new_trainer()).train()
    story.note_outcome()
    if story.saves:
        trainer.accelerator.wait_for_everyone()
        trainer = trainer if story.happens(0.5, "the same trainer") else new_trainer()
        trainer.train(story.choose.choice(story.saves))
        story.note_outcome()
    story.seen.append([line["grad_norm"] for line in trainer.state.log_history if "grad_norm" in line])


class _Module(small.Module):
    def __init__(self, story, manual):
        super().__init__(story.task, None)
        self._story, self.automatic_optimization = story, not manual

    def configure_optimizers(self):
        optimizers = self._story.new_optimizers()
        schedulers = [torch.optim.lr_scheduler.ExponentialLR(one, 0.9) for one in optimizers]
        return optimizers, [{"scheduler": one, "interval": "step"} for one in schedulers]

    def training_step(self, batch, index):
        story = self._story
        if self.automatic_optimization:
            return super().training_step(batch)
        self.manual_backward(super().training_step(batch))
        if (index + 1) % story.accumulate == 0:
            for optimizer in self.optimizers() if story.two else [self.optimizers()]:
                optimizer.step()
                optimizer.zero_grad()
        return None

    def on_before_optimizer_step(self, optimizer):
        story, scaler = self._story, getattr(self.trainer.precision_plugin, "scaler", None)
        if story.optimizers.index(optimizer) == 0:
            story.before_step()
        if story.max_norm and scaler and optimizer.defaults.get("fused"):  # Lightning refuses to clip these.
            scaler.unscale_(optimizer)
            self.trainer.precision_plugin.clip_grad_by_norm(optimizer, story.max_norm)
        elif story.max_norm and not self.automatic_optimization:
            self.clip_gradients(optimizer, story.max_norm, "norm")

    def configure_gradient_clipping(self, optimizer, *args, **kwargs):
        if not (self._story.scaled and optimizer.defaults.get("fused")):
            super().configure_gradient_clipping(optimizer, *args, **kwargs)

    def on_train_batch_end(self, *_):
        story, strategy = self._story, self.trainer.strategy
        story.after_step()
        if story.happens(0.2, "save"):
            self.trainer.save_checkpoint(story.new_save(str(len(story.saves))))
        elif story.saves and story.happens(0.2, "roll back"):
            saved = strategy.load_checkpoint(story.choose.choice(story.saves))
            strategy.load_model_state_dict(saved)
            strategy.load_optimizer_state_dict(saved)


def with_lightning(story):
    manual = story.two or story.happens(0.3, "manual optimization")
    module = _Module(story, manual)
    options = {"accumulate_grad_batches": story.accumulate, "gradient_clip_val": story.max_norm}

    def fit(save=None, epochs=1):
        trainer = small.lightning_trainer(
            story.kv, story.scaled, max_epochs=epochs, **{} if manual else options
        )
        trainer.fit(module, small.loader(STEPS * story.accumulate // 2), ckpt_path=save)
        story.note_outcome()

    fit(epochs=2)
    if story.saves:
        fit(story.choose.choice(story.saves), epochs=3)
