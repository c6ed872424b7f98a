"""`patch`, and the change to torch's DDP class that leads to all else.

The class itself is changed, and not its name, so it does not matter who has imported or subclassed it before.
The rest of the takeover is imported when the program wraps its first model.
"""

import functools
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from kvstore.integrations import options
from kvstore.integrations.patching import replace_method
from kvstore.startup import sitecustomize


def patch(
    *,
    compression: Mapping[str, Any] | None = None,
    approximate_clipping: bool | None = None,
    diloco: Mapping[str, Any] | None = None,
    per_parameter: bool | None = None,
) -> None:
    """From now on, give this process and its children kvstore wherever they build torch's DDP.

    It is `kvstore run` from one line, for a notebook or a Ray worker. All workers call it before they wrap a
    model. An argument that is None is read from its variable, such as `KV_COMPRESSION`.

    Args:
        compression: as in `set_gradient_compression`.
        approximate_clipping: clip by an estimate of the norm, and never wait for it.
        diloco: arguments of `kvstore.distributed.diloco`, which then replaces the averaging of gradients.
        per_parameter: as in `DistributedOptimizer`, for every optimizer.
    """
    options.write(
        compression=compression,
        approximate_clipping=approximate_clipping,
        diloco=diloco,
        per_parameter=per_parameter,
    )
    pass_on_to_children()
    _start()
    if "torch" in sys.modules:
        replace_ddp()


def pass_on_to_children() -> None:
    """Make each Python that this process starts, or turns into, take over too."""
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([sitecustomize.FOLDER, *paths]))


def replace_ddp() -> None:
    """Call it once torch has been imported."""
    _replace_constructor()
    if options.read()["diloco"] is not None:
        _watch_new_optimizers()


_start = functools.cache(sitecustomize.start)


@functools.cache
def _replace_constructor() -> None:
    def construct(torchs: Callable[..., None], self: Any, /, *args: Any, **kwargs: Any) -> None:
        from kvstore.takeover import wrapper

        if not wrapper.take_over(self, torchs, args, kwargs):
            torchs(self, *args, **kwargs)

    replace_method(sys.modules["torch"].nn.parallel.DistributedDataParallel, "__init__", construct)


@functools.cache
def _watch_new_optimizers() -> None:
    """A script may load its optimizer's state, with that of `diloco` in it, before it wraps the model."""

    def construct(torchs: Callable[..., None], self: Any, /, *args: Any, **kwargs: Any) -> None:
        from kvstore.integrations import local_training

        torchs(self, *args, **kwargs)
        local_training.watch(self)

    replace_method(sys.modules["torch"].optim.Optimizer, "__init__", construct)
