"""The public gated activation."""

from torch import Tensor

from k3lab.ops.dispatch import use_triton
from k3lab.ops.glu import reference
from k3lab.ops.glu.reference import Caps


def glu(gate: Tensor, up: Tensor, caps: Caps) -> Tensor:
    """β₁ tanh(gate/β₁) σ(gate) · β₂ tanh(up/β₂) on [tokens, width], evaluated in float32. Without caps, SwiGLU."""
    if gate.ndim != 2 or gate.shape != up.shape:
        raise ValueError(f"gate and up must both be [tokens, width], got {list(gate.shape)} and {list(up.shape)}")
    if use_triton("glu", gate):
        from k3lab.ops.glu import kernels

        return kernels.glu(gate, up, caps)
    return reference.glu(gate, up, caps)
