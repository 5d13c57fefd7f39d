"""How the routers' biases follow the load. Leading dimensions are layers, each balanced on its own."""

import torch
from torch import Tensor

NUM_BINS = 1000


def quantile_bias(bias: Tensor, histogram: Tensor, top_k: int) -> Tensor:
    """Quantile Balancing: the bias at which each expert would have won exactly its share of this step's tokens.

    `histogram` [..., experts, bins] counts, over every token of the step, the bias that would put the expert level
    with the token's cutoff. The new bias is the k/n quantile of that, interpolated within its bin and centred.
    """
    num_experts, num_bins = histogram.shape[-2:]
    low = bias.amin(-1, keepdim=True) - 1
    bin_width = (bias.amax(-1, keepdim=True) + 1 - low) / num_bins

    # Counts are multiplied by the number of experts, so that the target load stays an exact integer.
    counts = histogram.long() * num_experts
    target = histogram.sum(-1, keepdim=True) * top_k
    cumulative = counts.cumsum(-1)
    crossing = (cumulative < target).sum(-1, keepdim=True)
    inside = counts.gather(-1, crossing)
    before = cumulative.gather(-1, crossing) - inside
    position = crossing + (target - before) / inside.clamp_min(1)

    estimate = low + position.squeeze(-1) * bin_width
    return torch.where(target.squeeze(-1) > 0, estimate - estimate.mean(-1, keepdim=True), bias)


def sign_step_bias(bias: Tensor, load: Tensor, step_size: float) -> Tensor:
    """The baseline: a fixed step towards the mean load."""
    shortfall = load.sum(-1, keepdim=True) - load.long() * load.size(-1)
    return bias + step_size * shortfall.sign()
