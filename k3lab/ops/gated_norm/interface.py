"""The public gated RMS norm: checks its arguments and picks an implementation."""

from torch import Tensor

from k3lab.ops.dispatch import use_triton
from k3lab.ops.gated_norm import reference


def gated_rms_norm(o: Tensor, gate_logits: Tensor, gain: Tensor, eps: float) -> Tensor:
    """`sigmoid(gate_logits) * RMSNorm(o)` within each head of [tokens, heads, width]; the heads share `gain`."""
    if o.ndim != 3 or gate_logits.shape != o.shape or gain.shape != o.shape[2:]:
        raise ValueError(
            "gated_rms_norm expects o and gate_logits [tokens, heads, width] and gain [width], "
            f"got {tuple(o.shape)}, {tuple(gate_logits.shape)} and {tuple(gain.shape)}"
        )
    if use_triton("gated_norm", o):
        from k3lab.ops.gated_norm import kernels

        return kernels.gated_rms_norm(o, gate_logits, gain, eps)
    return reference.gated_rms_norm(o, gate_logits, gain, eps)
