"""The entry point of RMSNorm."""

from torch import Tensor

from k3lab.ops.rms_norm import reference


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """gain ⊙ x / √(mean(x²) + eps) over the last axis, computed in float32 and returned in the dtype of `x`."""
    return reference.rms_norm(x, gain, eps)
