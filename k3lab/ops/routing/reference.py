"""The sigmoid router and the Quantile Balancing table in plain PyTorch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Routing(NamedTuple):
    experts: Tensor
    """[tokens, k] int64, best first; of equal scores the lower index wins."""
    weights: Tensor
    """[tokens, k] float32: the only field with a gradient."""
    scores: Tensor
    """[tokens, experts] float32, without the bias."""
    cutoff: Tensor
    """[tokens] float32: the best biased score left out, or the worst of all when every expert is chosen."""


def route(x: Tensor, weight: Tensor, bias: Tensor, top_k: int, renormalize: bool, scale: float) -> Routing:
    precise = torch.promote_types(x.dtype, torch.float32)
    with torch.autocast(x.device.type, enabled=False):
        scores = F.linear(x.to(precise), weight.to(precise)).sigmoid()
    # Unlike topk, a stable sort promises how ties fall.
    ranked, ranking = (scores + bias).detach().sort(dim=-1, descending=True, stable=True)
    experts = ranking[:, :top_k].contiguous()
    weights = scores.gather(1, experts)
    if renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return Routing(experts, scale * weights, scores.detach(), ranked[:, min(top_k, len(bias) - 1)].contiguous())


def count_routing(routing: Routing, bias: Tensor, token_mask: Tensor | None, num_bins: int) -> tuple[Tensor, Tensor]:
    counted = torch.ones_like(routing.cutoff, dtype=torch.int32) if token_mask is None else token_mask.int()
    choices = routing.experts.flatten()
    load = counted.new_zeros(len(bias)).scatter_add_(0, choices, counted.repeat_interleave(routing.experts.shape[1]))

    low, width = bias.min() - 1, (bias.max() - bias.min() + 2) / num_bins
    margins = routing.cutoff - routing.scores.T
    bins = ((margins - low) / width).nan_to_num(0).clamp(0, num_bins - 1).long()
    return load, counted.new_zeros(len(bias), num_bins).scatter_add_(1, bins, counted.expand_as(bins))
