import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy

from kvstore.integrations.lightning import KVStrategy
from tests.integrations import setting as s


class Automatic(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net, self.logs = net, []

    def training_step(self, batch):
        return self.net(**batch).loss

    def validation_step(self, batch):
        self.log("loss", self.net(**batch).loss, sync_dist=True)

    def on_train_epoch_end(self):
        self.logs += [self.trainer.callback_metrics["loss"].item(), *self.lr_schedulers().get_last_lr()]

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), **s.ADAMW)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Manual(Automatic):
    def __init__(self, net, setting):
        super().__init__(net)
        self.automatic_optimization, self.setting = False, setting

    def training_step(self, batch, index):
        optimizer, last = self.optimizers(), (index + 1) % self.setting.accumulate == 0
        with optimizer.toggle_model(sync_grad=last):
            self.manual_backward(self.net(**batch).loss)
        if last:
            self.clip_gradients(optimizer, self.setting.max_norm, "norm")
            optimizer.step()
            optimizer.zero_grad()
            self.lr_schedulers().step()


def train(setting, kv, folder, resume=None, manual=False):
    net = setting.model()
    early_starts = s.watch_forward_passes(net)
    if setting.compiled:
        for block in net.transformer.h:
            block.compile(backend="aot_eager")
    module = Manual(net, setting) if manual else Automatic(net)
    options = {"gradient_clip_val": setting.max_norm, "accumulate_grad_batches": setting.accumulate}
    options = {} if manual else options
    if setting.precision == "bf16":
        options["precision"] = "bf16-mixed"
    elif setting.precision == "fp16":
        # This scale overflows at first.
        options["plugins"] = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**19))
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=DDPStrategy() if kv is None else KVStrategy(**setting.options(kv)),
        max_epochs=2,
        callbacks=ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    loader = torch.utils.data.DataLoader(setting.data(), s.BATCH)
    trainer.fit(module, loader, loader, ckpt_path=resume)
    return s.Outcome(net.state_dict(), module.logs, folder / "epoch=0.ckpt", early_starts)
