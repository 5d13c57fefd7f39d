"""Generating from a trained model."""

from k3lab.inference.generator import Generator, Sampling

__all__ = ["Generator", "Sampling"]
