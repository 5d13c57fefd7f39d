"""The two building blocks that every part uses: a linear map without bias, and RMSNorm."""

import torch
from torch import Tensor, nn

from k3lab.model.config import ModelConfig
from k3lab.ops.rms_norm import rms_norm


def linear(in_features: int, out_features: int, config: ModelConfig) -> nn.Linear:
    layer = nn.Linear(in_features, out_features, bias=False)
    nn.init.normal_(layer.weight, std=config.initializer_range)
    return layer


class RMSNorm(nn.Module):
    """Statistics in float32, result in the input's dtype."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)
