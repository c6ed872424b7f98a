"""`diloco` for a script or a framework that knows nothing of it."""

import pytest
import torch
import torch.distributed as dist

from tests.integrations import test_diloco as frameworks
from tests.integrations.setting import FRAMEWORKS, as_under_torchrun
from tests.integrations.test_diloco import OPTIONS, SAVED_STEP, STEPS, batches, new_task, plain_loop
from tests.takeover.harness import patched
from tests.training.harness import adamw, logged


def with_torch(_, task, folder, resume):
    """Each worker saves its own state, and loads it before it wraps the model."""
    optimizer = adamw(task.parameters())
    if resume:
        task.load_state_dict((saved := torch.load(folder / f"{dist.get_rank()}"))["model"])
        optimizer.load_state_dict(saved["optimizer"])
    model = torch.nn.parallel.DistributedDataParallel(task)
    for step, batch in enumerate(batches(resume * SAVED_STEP), 1 + resume * SAVED_STEP):
        model(**batch)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == SAVED_STEP:
            state = {"model": task.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state, folder / f"{dist.get_rank()}")
    dist.barrier()
    return torch.load(folder / "0")["model"]


@pytest.mark.parametrize("framework", ["torch", *FRAMEWORKS])
def test_it_is_a_plain_loop_with_diloco_also_after_a_resume(kv, framework):
    train = with_torch if framework == "torch" else getattr(frameworks, f"with_{framework}")
    saved, final = plain_loop(kv, new_task(), batches())
    with as_under_torchrun() as folder, logged() as warnings, patched(diloco=OPTIONS):
        for resume in (False, True):
            found = train(None, task := new_task(), folder, resume)
            torch.testing.assert_close([dict(found), dict(task.state_dict())], [saved, final], rtol=0, atol=0)
    assert not warnings


def test_a_compiled_wrapper_is_merged_too(kv):
    (expected,) = plain_loop(kv, new_task(), batches(), merges=(STEPS,))
    with patched(diloco=OPTIONS):
        task = new_task()
        model = torch.compile(torch.nn.parallel.DistributedDataParallel(task), backend="eager")
        optimizer = adamw(task.parameters())
        for batch in batches():
            model(**batch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(dict(task.state_dict()), expected)


def test_a_model_without_an_optimizer_is_refused(kv):
    def train():
        for _ in range(1000):
            model(torch.ones(1)).backward()
            model.module.weight.data -= model.module.weight.grad

    with patched(diloco={}):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        with pytest.raises(RuntimeError, match="found no torch optimizer"):
            train()


def test_the_flags_reach_our_own_classes(kv):
    with as_under_torchrun(), patched(diloco={"sync_every": 7}, compression={"type": "bf16"}):
        settings = frameworks.small().accelerator(kv)._settings
    assert settings.diloco == {"sync_every": 7, "compression": {"type": "bf16"}}
