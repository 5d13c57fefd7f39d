"""Per-Head Muon with QK-Clip, AdamW for the rest, and learning-rate schedules."""

from k3lab.optim.config import OptimConfig
from k3lab.optim.groups import build_optimizer
from k3lab.optim.muon import Muon

__all__ = ["Muon", "OptimConfig", "build_optimizer"]
