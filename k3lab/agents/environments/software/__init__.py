"""Writing and repairing code, under hidden tests."""

from k3lab.agents.environments.software.task import Software

__all__ = ["Software"]
