"""Multi-token prediction: one more layer that looks two tokens ahead."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from k3lab.model.backbone import Backbone
from k3lab.model.config import ModelConfig
from k3lab.model.context import Context
from k3lab.model.layers import RMSNorm, linear


class MultiTokenPredictor(nn.Module):
    """W_eh [RMS(Emb(x_{t+1})); RMS(h_t)] passes through MLA and MoE with plain residuals, to predict x_{t+2}."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.embedding_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.hidden_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.eh_proj = linear(2 * config.hidden_size, config.hidden_size, config)
        self.body = Backbone(config, ["mla"], [config.feed_forward], sublayers_per_block=None)

    def forward(self, mixture: Tensor, embedding: Tensor, context: Context) -> Tensor:
        """`mixture` is the backbone's output before its norm, `embedding` its input."""
        continues = context.documents.positions.roll(-1) > 0
        next_embedding = embedding.roll(-1, dims=0) * continues[:, None]
        x = self.eh_proj(torch.cat([self.embedding_norm(next_embedding), self.hidden_norm(mixture)], dim=-1))
        hidden, _ = self.body(x, replace(context, trace=replace(context.trace, depth_weights=None)))
        return hidden
