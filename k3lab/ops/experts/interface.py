"""The public routed experts."""

from torch import Tensor

from k3lab.ops.experts import reference
from k3lab.ops.glu import Caps


def routed_experts(
    x: Tensor, experts: Tensor, weights: Tensor, gate_proj: Tensor, up_proj: Tensor, down_proj: Tensor, caps: Caps
) -> Tensor:
    """Σᵢ weightsᵢ · Expertᵢ(x) over each token's chosen `experts`, where an expert is down · glu(gate · x, up · x).

    x is [tokens, width]; `experts` and `weights` are [tokens, k]; `gate_proj` and `up_proj` are
    [experts, hidden, width] and `down_proj` is [experts, width, hidden]. No token is dropped, and an expert that
    gets none has a gradient of exactly zero.
    """
    return reference.routed_experts(x, experts, weights, gate_proj, up_proj, down_proj, caps)
