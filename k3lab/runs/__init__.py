"""The run folder: build a Trainer from a recipe, save checkpoints, and resume."""

from k3lab.runs.training import fit

__all__ = ["fit"]
