"""The gated RMS norm in plain PyTorch."""

import torch
from torch import Tensor


def gated_rms_norm(o: Tensor, gate_logits: Tensor, gain: Tensor, eps: float) -> Tensor:
    dtype = torch.promote_types(o.dtype, torch.float32)
    exact = o.to(dtype)
    normalised = exact * torch.rsqrt(exact.square().mean(-1, keepdim=True) + eps) * gain.to(dtype)
    return (gate_logits.to(dtype).sigmoid() * normalised).to(o.dtype)
