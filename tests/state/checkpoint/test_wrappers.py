"""A wrapped model and optimizer resume exactly, wherever the optimizer runs."""

import torch
from torch import nn

import kvstore
from tests.jobs import logged, run_job
from tests.state.checkpoint.helpers import assert_same

MODES = {
    "workers": (False, torch.float32),
    "servers": (True, torch.float32),
    "servers in half precision": (True, torch.bfloat16),
}


def train(kv, directory, mode, resume):
    on_servers, dtype = MODES[mode]
    kv = kv.scope(mode)
    torch.manual_seed(int(resume))
    net = nn.Sequential(nn.Linear(100, 200), nn.BatchNorm1d(200), nn.Tanh(), nn.Linear(200, 1)).to(dtype)
    groups = [{"params": net[:2].parameters()}, {"params": net[2:].parameters(), "lr": 0.002}]
    model = kvstore.DistributedDataParallel(net, kv=kv)
    optimizer = kvstore.DistributedOptimizer(torch.optim.AdamW(groups), model, update_on_kvstore=on_servers)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [10, 30])
    kv.register_state("scheduler", scheduler)
    for step in range(kv.load_checkpoint(directory / mode) if resume else 0, 40):
        inputs = torch.randn(8, 100, generator=torch.Generator().manual_seed(10 * step + kv.rank))
        optimizer.zero_grad()
        model(inputs.to(dtype)).square().mean().backward()
        optimizer.step()
        scheduler.step()
        if step == 19:
            kv.save_checkpoint(directory / mode, extra=20)
    return {name: value.clone() for name, value in model.state_dict().items()}


def test_20_steps_a_restart_on_other_servers_and_20_more_equal_40(tmp_path):
    def job(resume, servers):
        def body(kv):
            lines = logged()
            outcomes = [train(kv, tmp_path, mode, resume) for mode in MODES]
            assert not [line for line in lines if "checkpoint" in line]
            return outcomes

        return run_job(body, workers=2, servers=servers, deterministic=True)[0]

    expected = job(resume=False, servers=2)
    assert_same(job(resume=True, servers=1), expected)
