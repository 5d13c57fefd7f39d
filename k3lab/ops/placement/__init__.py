"""MoonEP's planner: which rank computes each expert's assignments, so that all have the same work."""

from k3lab.ops.placement.interface import place_experts
from k3lab.ops.placement.reference import Placement

__all__ = ["Placement", "place_experts"]
