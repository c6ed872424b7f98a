"""timm's own code wraps the model, clips and steps: `with_timm.py FOLDER`."""

import os
import sys
from unittest import mock

import torch

# timm imports torchvision, of which this uses nothing, and which has no build for every torch.
stand_in = mock.MagicMock(FrozenBatchNorm2d=type("Frozen", (torch.nn.Module,), {}))
for part in ("datasets", "models.feature_extraction", "ops.misc", "transforms", "transforms.functional"):
    sys.modules["torchvision"] = sys.modules[f"torchvision.{part}"] = stand_in

import timm.optim  # noqa: E402
import timm.task  # noqa: E402
import timm.utils  # noqa: E402

torch.distributed.init_process_group("gloo")
torch.manual_seed(torch.distributed.get_rank())
net = timm.create_model("test_resnet", num_classes=4)
optimizer = timm.optim.create_optimizer_v2(net, "sgd", lr=0.1, weight_decay=0.01)
average = timm.utils.ModelEmaV3(net, decay=0.5)
task = timm.task.ClassificationTask(net, device=torch.device("cpu")).prepare_distributed()
for _ in range(4):
    optimizer.zero_grad()
    task(torch.randn(4, 3, 64, 64), torch.randint(4, (4,)))["loss"].backward()
    timm.utils.dispatch_clip_grad(net.parameters(), 1.0)
    optimizer.step()
    average.update(net)
if torch.distributed.get_rank() == 0:
    torch.save({"model": [net.state_dict(), average.state_dict()]}, os.path.join(sys.argv[1], "ckpt.pt"))
torch.distributed.destroy_process_group()
