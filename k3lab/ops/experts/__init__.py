"""The routed experts of a mixture, as grouped matrix products."""

from k3lab.ops.experts.interface import routed_experts

__all__ = ["routed_experts"]
