"""A strategy for Lightning's `Trainer` and for Fabric, with kvstore in place of DDP.

Importing this module also makes `strategy="kvstore"` work, in each of Lightning's packages.
"""

import importlib.util
import sys

from kvstore.integrations import patching, strategies
from kvstore.startup.sitecustomize import LIGHTNING_PACKAGES, when_imported

__all__ = ["KVStrategy"]


def _package() -> str:
    """The one whose class subclasses and LightningCLI get. The others convert an object when they get it."""
    if sys.modules.get("pytorch_lightning") and not sys.modules.get("lightning"):
        return "pytorch_lightning"
    if "lightning" in sys.modules or importlib.util.find_spec("lightning"):
        return "lightning.pytorch"
    return "pytorch_lightning" if importlib.util.find_spec("pytorch_lightning") else "lightning.pytorch"


with patching.needs_extra("lightning"):
    importlib.import_module(_name := _package())

KVStrategy = strategies.strategy_class(_name)

for _name in LIGHTNING_PACKAGES:
    when_imported(_name, strategies.register)
