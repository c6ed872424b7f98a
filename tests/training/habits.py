"""What training scripts do beside the loop. Each habit takes a `Script`, and returns what it has seen."""

import copy
import functools
import io
import math
import random
import threading
import types
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.dlpack import to_dlpack

from tests.training.harness import (
    LanguageModel,
    Run,
    adamw,
    mlp,
    sgd,
    tied,
    with_odd_layouts,
    with_statistics,
)

MODELS = [mlp, tied, LanguageModel, with_statistics, with_odd_layouts]
OPTIMIZERS = [
    sgd,
    lambda parameters: torch.optim.SGD(parameters, lr=0.05),
    adamw,
    lambda parameters: torch.optim.RMSprop(parameters, lr=0.003, eps=0.01, momentum=0.5),
]
FUSED = [lambda parameters: adamw(parameters, fused=True)]


@dataclass
class Script:
    run: Run
    net: nn.Module
    model: Any
    optimizer: Any
    kept: list

    @property
    def first(self):
        return next(self.net.parameters())

    @property
    def last(self):
        return list(self.net.parameters())[-2]

    def perhaps(self, choose, log, chance, table, rank=None):
        """Follow one of the habits in `table`, on all ranks or on one."""
        name, happens = choose.choice(sorted(table)), choose.random() < chance
        if happens and rank in (None, self.run.rank):
            log.append(name)
            seen = table[name](self)
            return None if table is WRITES else seen
        return None

    def between_steps(self, choose, log):
        """Read, write and keep at random. Returns what it has seen."""
        perhaps = functools.partial(self.perhaps, choose, log)
        alone = {name: read for name, read in READS.items() if name != "evaluation"}
        seen = [snapshot(self.kept), snapshot(perhaps(0.3, READS))]
        seen.append(snapshot(perhaps(0.2, alone, choose.choice([0, 1]))))
        perhaps(0.3, WRITES)
        self.kept.append(perhaps(0.05, KEEPS))
        self.kept.append(perhaps(0.05 * (not self.run.on_servers), KEEPS_OF_STATE))
        return seen

    def plain_state(self):
        return self.optimizer.state[self.last]


def _assigned(script):
    holder = torch.zeros(1)
    holder.data = script.last
    return holder


def _in_eval_mode(read):
    def habit(script):
        script.net.eval()
        try:
            return read(script)
        finally:
            script.net.train()

    return habit


def _loss_of(script):
    return lambda values: functional_call(script.net, values, torch.ones(2, 8)).square().sum()


def _named(script):
    return dict(script.net.named_parameters())


def _traced(script):
    traced = torch.jit.trace(script.net, torch.ones(2, 8), check_trace=False)
    kinds = {node.kind() for node in traced.inlined_graph.nodes()}
    assert not [kind for kind in kinds if kind.startswith("aten::") and kind.endswith("_")], kinds
    return traced(torch.ones(2, 8))


def _traced_function(script):
    with torch.no_grad():
        traced = torch.jit.trace(lambda x: x + script.last.data.sum(), torch.ones(1), check_trace=False)
    return traced(torch.ones(1))


def _saved(script):
    torch.save(script.model.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def _on_a_thread(script):
    seen = []
    thread = threading.Thread(target=lambda: seen.append(torch.tensor(script.last)))
    thread.start()
    thread.join()
    return seen[0]


def _without_overrides(script):
    with torch._C.DisableTorchFunction():
        return script.last * 2


def _from_its_storage(script):
    last = script.last
    return torch.zeros(0).set_(last.untyped_storage(), last.storage_offset(), last.shape, last.stride())


def _vector(script):
    return parameters_to_vector(p if p.is_contiguous() else p.contiguous() for p in script.net.parameters())


def _through_its_class(script):
    """A new optimizer of the same class takes a step on a copy."""
    copied = nn.Parameter(script.last.detach().clone())
    copied.grad = torch.ones_like(copied)
    type(script.optimizer)([copied], lr=0.5).step()
    return copied


def _evaluated(script):
    with torch.no_grad():
        return script.model(torch.ones(2, 8))


READS = {
    "tensor": lambda s: torch.tensor(s.last),
    "as_tensor": lambda s: torch.as_tensor(s.last, dtype=torch.float64),
    "asarray": lambda s: torch.asarray(s.last, copy=True, requires_grad=False),
    "new_tensor": lambda s: torch.zeros(1).new_tensor(s.last),
    "Tensor": lambda s: torch.Tensor(s.last),
    "as_subclass": lambda s: s.last.as_subclass(torch.Tensor),
    "data assignment": _assigned,
    "set_": lambda s: torch.no_grad()(torch.zeros(1).set_)(s.last),
    "storage": _from_its_storage,
    "dlpack": lambda s: torch.from_dlpack(to_dlpack(s.last)),
    "operator": lambda s: torch.ops.aten.clone(s.last),
    "without overrides": _without_overrides,
    "thread": _on_a_thread,
    "state_dict": _saved,
    "vector": _vector,
    "deepcopy": lambda s: copy.deepcopy(s.net).state_dict(),
    "func.grad": _in_eval_mode(lambda s: torch.func.grad(_loss_of(s))(_named(s))),
    "func.vjp": lambda s: torch.func.vjp(torch.sin, s.last)[1](torch.ones(s.last.shape)),
    "func.jacrev": lambda s: torch.func.jacrev(lambda p: p.square().sum())(s.last),
    "func.vmap": lambda s: torch.vmap(torch.sin)(s.last),
    "func.jvp": _in_eval_mode(lambda s: torch.func.jvp(s.net, (torch.ones(2, 8),), (torch.ones(2, 8),))),
    "evaluation": _in_eval_mode(_evaluated),
    "trace of a function": _traced_function,
    "optimizer state": lambda s: dict(s.plain_state()),
    "optimizer state_dict": lambda s: s.optimizer.state_dict()["state"].get(0, {}),
    "the optimizer's class": _through_its_class,
}
SLOW_READS = {
    "script": _in_eval_mode(lambda s: torch.jit.script(s.net)(torch.ones(2, 8))),
    "trace": _in_eval_mode(_traced),
    "export": _in_eval_mode(
        lambda s: torch.export.export(s.net, (torch.ones(2, 8),)).module()(torch.ones(2, 8))
    ),
}


def _rebind(script):
    script.last.data = script.last.data * 0.5


def _write_buffers(script, everywhere=True):
    for buffer in script.net.buffers() if everywhere or script.run.rank == 0 else ():
        if buffer.is_floating_point():
            buffer.data.mul_(0.5).add_(0.25)


def _recompute_statistics(script):
    torch.optim.swa_utils.update_bn([torch.randn(4, 8)], script.net)


def _scale_state(script):
    for name, value in script.plain_state().items():
        if name != "step" and value is not None:
            value.mul_(0.5)


def _change_rate(script):
    for group in script.optimizer.param_groups:
        group["lr"] *= 0.7


def _start_momentum(script):
    for group in script.optimizer.param_groups:
        if "dampening" in group:
            group["momentum"], group["dampening"] = 0.8, 0.3


def _transpose_memory(script):
    """It changes no number. DDP and a fused step would mix the values up, so they get a plain copy."""
    copied = script.last.data.clone()
    anew = script.run.ours and not script.optimizer.defaults.get("fused")
    script.last.data = copied.t().contiguous().t() if anew else copied


def _from_a_vector(script):
    """Each parameter keeps its layout, for the same reason."""
    odd = {p: torch.empty_like(p) for p in script.net.parameters() if not p.is_contiguous()}
    vector_to_parameters(_vector(script).detach() * 0.9, script.net.parameters())
    for parameter, memory in odd.items():
        parameter.data = memory.copy_(parameter.data)


def _prune_after_each_step(script):
    original, weight = script.optimizer.step, script.last

    def step(_, *args, **kwargs):
        loss = original(*args, **kwargs)
        weight.data[0] = 0
        return loss

    script.optimizer.step = types.MethodType(step, script.optimizer)


def _hook_the_step(script):
    weight, before = script.last, []

    def average(*_):
        weight.data.lerp_(before.pop(), 0.5)

    script.optimizer.register_step_pre_hook(lambda *_: before.append(weight.detach().clone()))
    script.optimizer.register_step_post_hook(average)


WRITES = {
    "in place": lambda s: torch.no_grad()(s.last.mul_)(0.9),
    "through data": lambda s: s.last.data.neg_(),
    "copy through data": lambda s: s.last.data.copy_(s.last.data.flip(0)),
    "through numpy": lambda s: s.first.detach().numpy().fill(0.01),
    "rebinding data": _rebind,
    "vector_to_parameters": _from_a_vector,
    "memory layout": _transpose_memory,
    "load_state_dict": lambda s: s.net.load_state_dict(
        {name: v // 1 if v.dtype is torch.int64 else v * 0.9 for name, v in s.net.state_dict().items()}
    ),
    "buffers": _write_buffers,
    "buffers on rank 0": lambda s: _write_buffers(s, everywhere=False),
    "statistics": _recompute_statistics,
    "clear state": lambda s: s.optimizer.state.clear(),
    "replace state": lambda s: setattr(s.optimizer, "state", type(s.optimizer.state)(dict)),
    "drop one state": lambda s: s.optimizer.state.pop(s.last, None),
    "scale one state": _scale_state,
    "reload state": lambda s: s.optimizer.load_state_dict(copy.deepcopy(s.optimizer.state_dict())),
    "learning rate": _change_rate,
    "momentum": _start_momentum,
    "a scheduler": lambda s: torch.optim.lr_scheduler.ExponentialLR(s.optimizer, 0.8).step(),
    "replace step": _prune_after_each_step,
    "step hooks": _hook_the_step,
}

KEEPS = {
    "a view": lambda s: s.last.detach()[0],
    "data": lambda s: s.first.data,
    "an alias": _assigned,
    "state_dict": lambda s: dict(s.net.named_parameters()),
}
KEEPS_OF_STATE = {
    "a tensor of state": lambda s: [value for value in s.plain_state().values() if value is not None],
    "one state": Script.plain_state,
}

BEFORE_STEP = {
    "clip": lambda s: nn.utils.clip_grad_norm_(s.model.parameters(), 0.1),
    "clip by the wrapper": lambda s: s.run.clip(s.model, 0.1, 3),
    "read a gradient": lambda s: torch.tensor(s.last.grad),
    "scale a gradient": lambda s: s.first.grad.mul_(0.5),
    "drop a gradient": lambda s: setattr(s.last, "grad", None),
    "read old weights": lambda s: torch.tensor(s.last),
    "buffers": _write_buffers,
    "learning rate": _change_rate,
}


CLIPS = {
    f"clip at {limit}": lambda s, limit=limit: s.run.clip(s.model, limit)
    for limit in (0.05, 1, 1000, math.inf)
}


def any_patience(seed, rank):
    """For `Pace.wait_limit_s`. Each worker judges by itself whether the network keeps up, maybe wrongly."""
    choose = random.Random(f"{seed} {rank}")
    return lambda *_: choose.choice([0, 1e-6, 1])


def snapshot(seen):
    return torch.utils._pytree.tree_map(lambda one: one if one is None else one.detach().clone(), seen)
