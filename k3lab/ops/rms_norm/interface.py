"""The entry point of RMSNorm."""

from torch import Tensor

from k3lab.ops.dispatch import use_triton
from k3lab.ops.rms_norm import reference

MAX_WIDTH = 16384


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """gain ⊙ x / √(mean(x²) + eps) over the last axis, computed in float32 and returned in the dtype of `x`."""
    if gain.shape != x.shape[-1:]:
        raise ValueError(f"a gain of shape {list(gain.shape)} does not fit rows of width {x.shape[-1]}")
    too_wide = f"a row of width {len(gain)} does not fit in registers" if len(gain) > MAX_WIDTH else None
    if not use_triton("rms_norm", x, too_wide):
        return reference.rms_norm(x, gain, eps)

    from k3lab.ops.rms_norm import kernels

    return kernels.rms_norm(x, gain, eps)
