"""QK-Clip: after an update, shrink the heads whose attention logits have grown too large."""

import torch
from torch import Tensor

from k3lab.model.mla import GatedMLA


@torch.no_grad()
def clip_attention_logits(layer: GatedMLA, max_logits: Tensor, threshold: float) -> None:
    """Scale each head's logits by γ = min(1, threshold / its largest logit). Frozen weights stay as they are."""
    if not (layer.q_proj.weight.requires_grad and layer.kv_b_proj.weight.requires_grad):
        return
    gamma = (threshold / max_logits.clamp_min(threshold))[:, None, None]
    queries = layer.q_proj.weight.unflatten(0, (layer.num_heads, -1))
    keys = layer.kv_b_proj.weight.unflatten(0, (layer.num_heads, -1))
    queries[:, : layer.content_dim] *= gamma.sqrt()
    keys[:, : layer.content_dim] *= gamma.sqrt()
    # All heads share the rest of the key, so there the query takes the whole factor.
    queries[:, layer.content_dim :] *= gamma
