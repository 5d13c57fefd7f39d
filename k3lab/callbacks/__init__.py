"""Callbacks that watch a run. Each works in any `Trainer`, and training is the same without them."""

from k3lab.callbacks.depth_attention import DepthAttention
from k3lab.callbacks.expert_load import ExpertLoad
from k3lab.callbacks.health import Health
from k3lab.callbacks.recall import Recall
from k3lab.callbacks.sample_captions import SampleCaptions
from k3lab.callbacks.shuffled_images import ShuffledImages
from k3lab.callbacks.spending import Spending
from k3lab.callbacks.throughput import Throughput

__all__ = [
    "DepthAttention",
    "ExpertLoad",
    "Health",
    "Recall",
    "SampleCaptions",
    "ShuffledImages",
    "Spending",
    "Throughput",
]
