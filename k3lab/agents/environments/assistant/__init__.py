"""Mail, notes and chat over several simulated days."""

from k3lab.agents.environments.assistant.task import Assistant

__all__ = ["Assistant"]
