"""Scoring a trained model: on shards, and with lm-evaluation-harness (`k3lab.evaluation.harness`)."""

from k3lab.evaluation.scoring import evaluate

__all__ = ["evaluate"]
