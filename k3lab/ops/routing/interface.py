"""The public router and its counters."""

from torch import Tensor

from k3lab.ops.dispatch import use_triton
from k3lab.ops.routing import reference
from k3lab.ops.routing.reference import Routing


def route(x: Tensor, weight: Tensor, bias: Tensor, top_k: int, *, renormalize: bool, scale: float) -> Routing:
    """Send each token of x [tokens, width] to the `top_k` experts with the largest σ(weight · x) + bias.

    The bias only selects: an expert's weight is `scale` times its plain score, divided by the chosen scores' sum if
    `renormalize`. A single choice is never renormalised, since that would leave the router without a gradient.
    """
    if not 1 <= top_k <= len(weight):
        raise ValueError(f"cannot choose {top_k} of {len(weight)} experts")
    if bias.shape != weight.shape[:1]:
        raise ValueError(f"{len(weight)} experts need as many biases, got {list(bias.shape)}")
    renormalize = renormalize and top_k > 1
    if use_triton("route", x):
        from k3lab.ops.routing.kernels import Route

        return Routing(*Route.apply(x, weight, bias, top_k, renormalize, scale))
    return reference.route(x, weight, bias, top_k, renormalize, scale)


def count_routing(routing: Routing, bias: Tensor, token_mask: Tensor | None, num_bins: int) -> tuple[Tensor, Tensor]:
    """Tokens per expert [experts], and Quantile Balancing's histogram of cutoff − score [experts, num_bins], in int32.

    The bins divide [min(bias) − 1, max(bias) + 1] evenly. Tokens whose `token_mask` is false are left out.
    """
    if token_mask is not None and token_mask.shape != routing.cutoff.shape:
        raise ValueError(f"the mask is {list(token_mask.shape)}, but {len(routing.cutoff)} tokens were routed")
    if use_triton("count_routing", routing.scores):
        from k3lab.ops.routing import counting

        return counting.count_routing(routing, bias, token_mask, num_bins)
    return reference.count_routing(routing, bias, token_mask, num_bins)
