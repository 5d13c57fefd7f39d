"""RMSNorm in plain PyTorch."""

import torch
from torch import Tensor


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    # The backward passes of square and mean each cost further passes over x.
    return torch.rsqrt((x * x).sum(-1, keepdim=True) / x.shape[-1] + eps)


def widened(x: Tensor) -> Tensor:
    """`x` in float32, unless it is wider already."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    wide = widened(x)
    return (wide * inverse_rms(wide, eps) * gain).to(x.dtype)
