"""Questions that are answered by searching a corpus."""

from k3lab.agents.environments.search.task import Search

__all__ = ["Search"]
