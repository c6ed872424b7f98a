"""kvstore's training wrappers inside other frameworks. Each module is imported on first use.

kvstore.integrations.transformers.Trainer
kvstore.integrations.accelerate.Accelerator
kvstore.integrations.lightning.KVStrategy
"""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name in ("accelerate", "lightning", "transformers"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
