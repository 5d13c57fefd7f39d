"""The report's environments, as tasks. Each loads on first use, so that none needs another's dependencies."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from k3lab.agents.environments.assistant import Assistant
    from k3lab.agents.environments.autonomous import Autonomous
    from k3lab.agents.environments.kernels import Kernels
    from k3lab.agents.environments.knowledge_work import KnowledgeWork
    from k3lab.agents.environments.search import Search
    from k3lab.agents.environments.software import Software
    from k3lab.agents.environments.vision import Vision
    from k3lab.agents.environments.web import Web

__all__ = ["Assistant", "Autonomous", "Kernels", "KnowledgeWork", "Search", "Software", "Vision", "Web"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    package = "knowledge_work" if name == "KnowledgeWork" else name.lower()
    return getattr(importlib.import_module(f"{__name__}.{package}"), name)
