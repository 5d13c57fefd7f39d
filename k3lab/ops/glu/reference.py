"""SiTU-GLU and SwiGLU in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

Caps = tuple[float, float] | None
"""SiTU's soft limits (β₁, β₂) on the gate and up branches. None leaves both unlimited, which is SwiGLU."""


def glu(gate: Tensor, up: Tensor, caps: Caps) -> Tensor:
    precise = torch.promote_types(gate.dtype, torch.float32)
    a, u = gate.to(precise), up.to(precise)
    if caps is None:
        return (F.silu(a) * u).to(gate.dtype)
    gate_cap, up_cap = caps
    return (gate_cap * up_cap * torch.tanh(a / gate_cap) * torch.sigmoid(a) * torch.tanh(u / up_cap)).to(gate.dtype)
