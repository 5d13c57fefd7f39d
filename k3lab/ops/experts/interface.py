"""The public routed experts."""

import torch
from torch import Tensor

from k3lab.ops.dispatch import use_triton
from k3lab.ops.experts import reference
from k3lab.ops.glu import Caps
from k3lab.ops.microscaling import Format, fake_quantize


def routed_experts(
    x: Tensor, experts: Tensor, weights: Tensor, gate_proj: Tensor, up_proj: Tensor, down_proj: Tensor, caps: Caps,
    activations: Format | None = None,
) -> Tensor:  # fmt: skip
    """Σᵢ weightsᵢ · Expertᵢ(x) over each token's chosen `experts`, where an expert is down · glu(gate · x, up · x).

    x is [tokens, width]; `experts` and `weights` are [tokens, k]; `gate_proj` and `up_proj` are
    [experts, hidden, width] and `down_proj` is [experts, width, hidden]. No token is dropped, and an expert that
    gets none has a gradient of exactly zero.

    `activations` rounds the input of each product: x, and the hidden row once it is scaled by its weight.
    """
    num_experts, hidden, width = gate_proj.shape
    shapes = [tuple(tensor.shape) for tensor in (x, weights, up_proj, down_proj)]
    expected = [(len(experts), width), experts.shape, gate_proj.shape, (num_experts, width, hidden)]
    if shapes != expected:
        raise ValueError(f"x, weights, up_proj and down_proj must be {[tuple(s) for s in expected]}, got {shapes}")
    x = fake_quantize(x, activations) if activations else x
    if use_triton("routed_experts", x, None if len(x) else "there are no tokens"):
        from k3lab.ops.experts.function import RoutedExperts

        settings = caps, activations, torch.is_grad_enabled()
        return RoutedExperts.apply(x, experts, weights, gate_proj, up_proj, down_proj, *settings)
    return reference.routed_experts(x, experts, weights, gate_proj, up_proj, down_proj, caps, activations)
