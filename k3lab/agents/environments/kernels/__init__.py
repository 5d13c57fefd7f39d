"""Making k3lab's own operations fast."""

from k3lab.agents.environments.kernels.task import Kernels

__all__ = ["Kernels"]
