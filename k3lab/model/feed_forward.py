"""The dense feed-forward, which is also the shared expert."""

from torch import Tensor, nn

from k3lab.model.config import ModelConfig
from k3lab.model.context import Context
from k3lab.model.layers import linear
from k3lab.ops.glu import glu
from k3lab.ops.projections import project


class GatedFeedForward(nn.Module):
    """SiTU-GLU: W_down [β₁ tanh(a/β₁) ⊙ σ(a) ⊙ β₂ tanh(u/β₂)], with a = W_gate x and u = W_up x."""

    def __init__(self, config: ModelConfig, intermediate_size: int | None = None) -> None:
        super().__init__()
        width, inner = config.hidden_size, intermediate_size or config.intermediate_size
        self.gate_proj, self.up_proj = linear(width, inner, config), linear(width, inner, config)
        self.down_proj = linear(inner, width, config)
        self.caps = config.activation_caps

    def forward(self, x: Tensor, context: Context) -> Tensor:
        (y,) = project(self.activate(*project(x, self.gate_proj, self.up_proj)), self.down_proj)
        return y

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        return glu(gate, up, self.caps)
