"""QK-Clip: after an update, shrink the heads whose attention logits have grown too large."""

import torch
import torch.nn.functional as F
from torch import Tensor

from k3lab.model.mla import GatedMLA
from k3lab.optim.shards import local, own_rows


@torch.no_grad()
def clip_attention_logits(layer: GatedMLA, max_logits: Tensor, threshold: float) -> None:
    """Scale each head's logits by γ = min(1, threshold / its largest logit). Frozen weights stay as they are."""
    if not (layer.q_proj.weight.requires_grad and layer.kv_b_proj.weight.requires_grad):
        return
    gamma = (threshold / max_logits.clamp_min(threshold))[:, None]
    content = gamma.sqrt().expand(-1, layer.content_dim)
    # All heads share the rest of the key, so there the query takes the whole factor.
    _scale_rows(layer.q_proj.weight, torch.cat([content, gamma.expand(-1, layer.shared_dim)], dim=1))
    _scale_rows(layer.kv_b_proj.weight, F.pad(content, (0, layer.value_dim), value=1))


def _scale_rows(weight: Tensor, factors: Tensor) -> None:
    """A rank may hold only some of the rows, and its share may begin in the middle of a head."""
    local(weight).mul_(factors.flatten()[own_rows(weight), None])
