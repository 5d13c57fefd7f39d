"""Scaffolds: what stands between a model and a world. The built-in ones are the YAML files here."""

from k3lab.agents.scaffolds.config import ContextPolicy, Scaffold, read_scaffold
from k3lab.agents.scaffolds.toolbox import Toolbox
from k3lab.agents.scaffolds.workspace import Workspace

__all__ = ["ContextPolicy", "Scaffold", "Toolbox", "Workspace", "read_scaffold"]
