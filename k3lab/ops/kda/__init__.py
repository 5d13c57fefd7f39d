"""Kimi Delta Attention over packed documents."""

from k3lab.ops.kda.interface import MIN_LOWER_BOUND, kda

__all__ = ["MIN_LOWER_BOUND", "kda"]
