"""Stable LatentMoE: routed experts in a narrow latent space, beside shared experts at full width."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from k3lab.model.balancing import NUM_BINS
from k3lab.model.config import ModelConfig
from k3lab.model.context import Context, ExpertCounts
from k3lab.model.feed_forward import GatedFeedForward
from k3lab.model.layers import RMSNorm, linear
from k3lab.ops.experts import routed_experts
from k3lab.ops.microscaling import MXFP4, MXFP8, fake_quantize
from k3lab.ops.projections import UNCHANGED, project, project_and_add
from k3lab.ops.routing import Routing, count_routing, route


class LatentMoE(nn.Module):
    """y = W↑ RMS(Σᵢ pᵢ Eᵢ(W↓ x)) + Shared(x), where the router scores the full-width x."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, latent = config.hidden_size, config.routed_expert_hidden_size
        self.router = Router(config)
        self.latent_down = linear(width, latent, config) if latent else nn.Identity()
        self.experts = Experts(config)
        self.latent_norm = (
            RMSNorm(latent, config.rms_norm_eps) if latent and config.latent_moe_use_norm else nn.Identity()
        )
        self.latent_up = linear(latent, width, config) if latent else nn.Identity()
        shared_size = config.num_shared_experts * config.moe_intermediate_size
        self.shared_experts = GatedFeedForward(config, shared_size) if shared_size else None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        shared = self.shared_experts
        shared_projs = [shared.gate_proj, shared.up_proj] if shared else []
        x, latent, *branches = project(x, UNCHANGED, self.latent_down, *shared_projs)
        mixed = self.latent_norm(self.experts(latent, self.router(x, context)))
        shared_term = [(shared.activate(*branches), shared.down_proj)] if shared else []
        return project_and_add((mixed, self.latent_up), *shared_term)


class Router(nn.Module):
    """Chooses the k largest of σ(W x) + bias, and weighs them by σ(W x) alone."""

    bias: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.top_k = config.num_experts_per_token
        self.renormalize, self.scale = config.moe_renormalize, config.routed_scaling_factor
        self.weight = _normal(config, config.num_experts, config.hidden_size)
        self.register_buffer("bias", torch.zeros(config.num_experts, dtype=torch.float32))

    def forward(self, x: Tensor, context: Context) -> Routing:
        routing = route(x, self.weight, self.bias, self.top_k, renormalize=self.renormalize, scale=self.scale)
        if (counts := context.trace.expert_counts) is not None:
            counts[self] = ExpertCounts(*count_routing(routing, self.bias, context.token_mask, NUM_BINS))
        if context.trace.routing is not None:
            context.trace.routing[self] = routing
        return routing

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow the model between devices, but keep the bias float32: bfloat16 would round its updates away."""
        bias = self.bias
        super()._apply(fn, recurse)
        if self.bias.dtype != torch.float32:
            self.bias = bias.to(self.bias.device)
        return self


class Experts(nn.Module):
    """Every routed expert's SiTU-GLU, stacked so that they run as grouped matrix products.

    When quantised, the parameters are master weights: every pass, in training or not, sees their MXFP4 rounding.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        count, inner = config.num_experts, config.moe_intermediate_size
        width = config.routed_expert_hidden_size or config.hidden_size
        self.gate_proj, self.up_proj = _normal(config, count, inner, width), _normal(config, count, inner, width)
        self.down_proj = _normal(config, count, width, inner)
        self.caps, self.quantized = config.activation_caps, config.expert_quantization is not None

    def forward(self, x: Tensor, routing: Routing) -> Tensor:
        matrices = map(self.rounded, (self.gate_proj, self.up_proj, self.down_proj))
        return self.mix(x, routing.experts, routing.weights, *matrices)

    def rounded(self, matrices: Tensor) -> Tensor:
        return fake_quantize(matrices, MXFP4) if self.quantized else matrices

    def mix(self, x: Tensor, experts: Tensor, weights: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return routed_experts(x, experts, weights, gate, up, down, self.caps, MXFP8 if self.quantized else None)


def _normal(config: ModelConfig, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).normal_(std=config.initializer_range))
