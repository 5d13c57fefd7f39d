"""The public gated activation."""

from torch import Tensor

from k3lab.ops.glu import reference
from k3lab.ops.glu.reference import Caps


def glu(gate: Tensor, up: Tensor, caps: Caps) -> Tensor:
    """β₁ tanh(gate/β₁) σ(gate) · β₂ tanh(up/β₂) on [tokens, width], evaluated in float32. Without caps, SwiGLU."""
    return reference.glu(gate, up, caps)
