"""Rebuilding a black box from a limited number of queries."""

from k3lab.agents.environments.autonomous.task import Autonomous

__all__ = ["Autonomous"]
