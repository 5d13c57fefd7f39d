"""Kimi Delta Attention: a gated delta rule whose state decays channel by channel."""

import math

import torch
from torch import Tensor, nn

from k3lab.model.config import ModelConfig
from k3lab.model.context import Context
from k3lab.model.layers import RMSNorm, linear
from k3lab.ops.gated_norm import gated_rms_norm
from k3lab.ops.projections import project
from k3lab.ops.short_conv import short_conv


class KimiDeltaAttention(nn.Module):
    """Per head, S ← (I − β k kᵀ) Diag(α) S + β k vᵀ and o = Sᵀ q, with log α = g_min · σ(exp(A) · z)."""

    supports_cache = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        settings, width = config.linear_attn_config, config.hidden_size
        self.num_heads, self.head_dim = settings.num_heads, settings.head_dim
        self.lower_bound = settings.gate_lower_bound
        channels = self.num_heads * self.head_dim

        self.q_proj, self.k_proj, self.v_proj = (linear(width, channels, config) for _ in "qkv")
        self.q_conv1d, self.k_conv1d, self.v_conv1d = (
            ShortConvolution(channels, settings.short_conv_kernel_size) for _ in "qkv"
        )
        self.b_proj = linear(width, self.num_heads, config)

        self.f_a_proj, self.f_b_proj = linear(width, self.head_dim, config), linear(self.head_dim, channels, config)
        self.A_log = nn.Parameter(torch.zeros(self.num_heads))
        self.dt_bias = nn.Parameter(_initial_decay_bias(channels))

        # Kimi Linear's output gate passes through one head's width; K3's is a single full-rank matrix.
        self.g_a_proj = nn.Identity() if settings.use_full_rank_gate else linear(width, self.head_dim, config)
        self.g_proj = linear(width if settings.use_full_rank_gate else self.head_dim, channels, config)
        self.o_norm = RMSNorm(self.head_dim, config.rms_norm_eps)
        self.o_proj = linear(channels, width, config)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        full_rank = isinstance(self.g_a_proj, nn.Identity)
        first_gate_proj = self.g_proj if full_rank else self.g_a_proj
        q, k, v, beta, decay, gate = project(
            x, self.q_proj, self.k_proj, self.v_proj, self.b_proj, self.f_a_proj, first_gate_proj
        )
        q, k, v = self._convolve(q, k, v, context)
        decay, gate = self.f_b_proj(decay), gate if full_rank else self.g_proj(gate)
        q, k, v, decay, gate = (t.unflatten(-1, (self.num_heads, self.head_dim)) for t in (q, k, v, decay, gate))

        cache, precise = context.cache, torch.promote_types(q.dtype, torch.float32)
        out, state = context.kda(
            *(q, k, v, decay, beta, self.A_log, self.dt_bias),
            lower_bound=self.lower_bound,
            initial_state=cache.load(self, self.state_shape, precise) if cache else None,
            return_final_state=cache is not None,
        )
        if cache and state is not None:
            cache.store(self, state)
        out = gated_rms_norm(out, gate, self.o_norm.weight, self.o_norm.eps)
        return project(out.flatten(1), self.o_proj)[0]

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.num_heads, self.head_dim, self.head_dim

    @property
    def filters(self) -> Tensor:
        """The three convolutions as one, over q, k and v side by side."""
        return torch.cat([self.q_conv1d.weight, self.k_conv1d.weight, self.v_conv1d.weight])

    def _convolve(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> tuple[Tensor, ...]:
        if context.cache is None:
            return self.q_conv1d(q, context), self.k_conv1d(k, context), self.v_conv1d(v, context)
        filters = self.filters
        history = context.cache.window(self.q_conv1d, torch.cat([q, k, v], -1), filters.size(-1) - 1)
        return tuple(part[history.new] for part in short_conv(history.rows, filters, history.documents).chunk(3, -1))


class ShortConvolution(nn.Module):
    """A causal depthwise convolution within each document, then SiLU."""

    def __init__(self, channels: int, kernel_size: int) -> None:
        super().__init__()
        bound = kernel_size**-0.5  # As nn.Conv1d starts.
        self.weight = nn.Parameter(torch.empty(channels, 1, kernel_size).uniform_(-bound, bound))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return context.short_conv(x, self.weight)


def _initial_decay_bias(channels: int) -> Tensor:
    """softplus⁻¹(Δ) with Δ log-uniform on [0.001, 0.1], as in Mamba-2."""
    delta = torch.empty(channels).uniform_(math.log(1e-3), math.log(1e-1)).exp()
    return delta.expm1().log()
