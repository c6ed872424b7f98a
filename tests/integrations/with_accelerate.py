import accelerate
import torch

from kvstore.integrations.accelerate import Accelerator
from tests.integrations import setting as s


def train(setting, kv, folder, resume=None):
    s.forget_accelerators()
    kind, options = (accelerate.Accelerator, {}) if kv is None else (Accelerator, setting.options(kv))
    options["dynamo_backend"] = "aot_eager" if setting.compiled else None
    accelerator = kind(
        cpu=True, gradient_accumulation_steps=setting.accumulate, mixed_precision=setting.precision, **options
    )
    net = setting.model()
    early_starts = s.watch_forward_passes(net)
    optimizer = torch.optim.AdamW(net.parameters(), **s.ADAMW)
    model, optimizer, scheduler, loader = accelerator.prepare(
        net,
        optimizer,
        torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        torch.utils.data.DataLoader(setting.data(), s.BATCH),
    )
    if resume:
        accelerator.load_state(resume)
    logs = []
    for epoch in range(bool(resume), 2):
        model.train()
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                if accelerator.sync_gradients:
                    norm = accelerator.clip_grad_norm_(model.parameters(), setting.max_norm)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        model.eval()
        with torch.no_grad():
            loss = accelerator.reduce(model(**batch).loss, "mean")
        logs += [norm.item(), loss.item(), *scheduler.get_last_lr()]
        if epoch == 0:
            accelerator.save_state(folder / "state")
    return s.Outcome(net.state_dict(), logs, folder / "state", early_starts)
