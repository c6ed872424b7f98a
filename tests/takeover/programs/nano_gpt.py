"""A script with nanoGPT's habits: `nano_gpt.py FOLDER STEPS`. It resumes from a checkpoint there."""

import os
import sys

import torch
from torch import nn
from torch.distributed import destroy_process_group, init_process_group
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP

WORDS, WIDTH, CONTEXT, ACCUMULATE = 2000, 160, 8, 2


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.tokens.weight = self.head.weight
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
            )
            for _ in range(2)
        )

    def forward(self, ids, targets):
        x = self.tokens(ids)
        for block in self.blocks:
            x = x + block(x)
        return F.cross_entropy(self.head(x).flatten(0, 1), targets.flatten())


path, last_step = os.path.join(sys.argv[1], "ckpt.pt"), int(sys.argv[2])
init_process_group("gloo")
rank = int(os.environ["RANK"])
torch.manual_seed(1337 + rank)
raw_model, step = GPT(), 0
scaler = torch.amp.GradScaler("cpu", 1024)
optimizer = torch.optim.AdamW(raw_model.parameters(), eps=1e-3, fused=True)
if os.path.exists(path):
    checkpoint = torch.load(path)
    raw_model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    step, checkpoint = checkpoint["step"], None
model = DDP(torch.compile(raw_model, backend="aot_eager"))

while step < last_step:
    for group in optimizer.param_groups:
        group["lr"] = 0.01 / (1 + step)
    torch.manual_seed(2 * step + rank)
    for micro_step in range(ACCUMULATE):
        model.require_backward_grad_sync = micro_step == ACCUMULATE - 1
        text = torch.randint(WORDS, (2, CONTEXT + 1))
        scaler.scale(model(text[:, :-1], text[:, 1:]) / ACCUMULATE).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0 if step % 2 else 100.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad(set_to_none=True)
    step += 1
if rank == 0:
    torch.save({"model": raw_model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, path)
destroy_process_group()
