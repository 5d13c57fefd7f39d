"""k3lab: train, change and question the Kimi K3 recipe.

Subpackages load on first use, so that `import k3lab` and `k3lab --help` do not wait for torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from k3lab.pretrained import export, load

__all__ = ["export", "load"]

_SUBPACKAGES = ("callbacks", "datamodules", "inference", "model", "modules", "ops", "optim", "vision")


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"k3lab.{name}")
    if name in __all__:
        return getattr(importlib.import_module("k3lab.pretrained"), name)
    raise AttributeError(f"module 'k3lab' has no attribute {name!r}")
