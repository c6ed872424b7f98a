import transformers

from kvstore.integrations.transformers import Trainer
from tests.integrations import setting as s


def train(setting, kv, folder, resume=None):
    s.forget_accelerators()
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        max_steps=s.STEPS,
        per_device_train_batch_size=s.BATCH,
        gradient_accumulation_steps=setting.accumulate,
        max_grad_norm=setting.max_norm,
        learning_rate=s.ADAMW["lr"],
        adam_epsilon=s.ADAMW["eps"],
        bf16=setting.precision == "bf16",
        torch_compile_backend="aot_eager" if setting.compiled else None,
        eval_strategy="steps",
        eval_steps=s.SAVED_STEP,
        logging_steps=s.SAVED_STEP,
        save_steps=s.SAVED_STEP,
        disable_tqdm=True,
    )
    net, data = setting.model(), setting.data()
    early_starts = s.watch_forward_passes(net)
    kind, options = (transformers.Trainer, {}) if kv is None else (Trainer, setting.options(kv))
    trainer = kind(net, arguments, train_dataset=data, eval_dataset=data, **options)
    trainer.train(resume and str(resume))
    names = ("loss", "grad_norm", "learning_rate", "eval_loss")
    logs = [line[name] for line in trainer.state.log_history for name in names if name in line]
    return s.Outcome(net.state_dict(), logs, folder / f"checkpoint-{s.SAVED_STEP}", early_starts)
