"""k3lab: train, change and question the Kimi K3 recipe.

Subpackages load on first use, so that `import k3lab` and `k3lab --help` do not wait for torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from k3lab.config.recipe import load_recipe
    from k3lab.pretrained import export, load, load_engine

__all__ = ["export", "load", "load_engine", "load_recipe"]

_HOMES = {"export": "pretrained", "load": "pretrained", "load_engine": "pretrained", "load_recipe": "config.recipe"}
_SUBPACKAGES = ("callbacks", "datamodules", "inference", "model", "modules", "ops", "optim", "vision")


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"k3lab.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"k3lab.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'k3lab' has no attribute {name!r}")
