"""Generating from a trained model."""

from k3lab.inference.engine import Engine
from k3lab.inference.generation import Generation
from k3lab.inference.prefill import Score
from k3lab.inference.sampling import Sampling

__all__ = ["Engine", "Generation", "Sampling", "Score"]
