"""The entry points of the decoding operations."""

from torch import Tensor

from k3lab.ops.decode import reference
from k3lab.ops.decode.reference import ExpertWeights, KDAWeights


def kda_step(projected: Tensor, weights: KDAWeights, windows: Tensor, states: Tensor, slots: Tensor) -> Tensor:
    """KDA between its projections: convolution, norms, gates, recurrence and gated output norm. [rows, channels].

    Args:
        projected: [rows, at least 5 · channels + heads]: q, k, v, the decay's logits, the output gate's, and β's.
        weights: the layer's small tensors, in float32 or better.
        windows: [slots, taps − 1, 3 · channels], the convolution's earlier inputs, oldest first. Updated in place.
        states: [slots, heads, key, value]. Updated in place.
        slots: [rows], each row's index in those two.
    """
    return reference.kda_step(projected, weights, windows, states, slots)


def paged_attention(
    q_latent: Tensor, q_shared: Tensor, pages: Tensor, table: Tensor, positions: Tensor, scale: float
) -> Tensor:
    """Each head's softmax mixture of its sequence's latents, [rows, heads, latent].

    Args:
        q_latent: [rows, heads, latent], the content query carried into the latent's space.
        q_shared: [rows, heads, shared].
        pages: [pages, tokens in a page, latent + shared].
        table: [rows, any], each sequence's pages in order. Entries past its end may name any page.
        positions: [rows], the last token that each row sees.
        scale: of the logits.
    """
    return reference.paged_attention(q_latent, q_shared, pages, table, positions, scale)


def step_experts(x: Tensor, experts: Tensor, shares: Tensor, weights: ExpertWeights, shared: Tensor) -> Tensor:
    """LatentMoE between its projections: the routed experts' mixture, then the shared experts' hidden units.

    Args:
        x: [rows, width], the routed experts' input.
        experts: [rows, k], each row's choices.
        shares: [rows, k], their weights.
        weights: the routed experts, in the dtype of `x`.
        shared: [rows, 2 · units], the shared experts' gate and up branches. There may be no units.
    """
    return reference.step_experts(x, experts, shares, weights, shared)
