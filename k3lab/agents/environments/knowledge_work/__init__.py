"""Requests over tables and documents, for a file that the grader recomputes."""

from k3lab.agents.environments.knowledge_work.task import KnowledgeWork

__all__ = ["KnowledgeWork"]
