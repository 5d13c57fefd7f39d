"""Choosing each token's experts, and counting the choices for load balancing."""

from k3lab.ops.routing.interface import count_routing, route
from k3lab.ops.routing.reference import Routing

__all__ = ["Routing", "count_routing", "route"]
