"""The decoding operations in vectorised PyTorch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from k3lab.ops.experts.reference import routed_experts
from k3lab.ops.gated_norm.reference import gated_rms_norm
from k3lab.ops.glu.reference import Caps, glu
from k3lab.ops.kda.reference import activate
from k3lab.ops.rms_norm.reference import rms_norm


class KDAWeights(NamedTuple):
    filters: Tensor  # [taps, 3 · heads · width]; the last tap meets the new token
    A_log: Tensor  # [heads]
    dt_bias: Tensor  # [heads · width]
    gain: Tensor  # [width], of the output's norm
    lower_bound: float | None
    eps: float


class ExpertWeights(NamedTuple):
    gate_proj: Tensor  # [experts, hidden, width]
    up_proj: Tensor
    down_proj: Tensor  # [experts, width, hidden]
    gain: Tensor | None  # [width], if the mixture is normalised
    eps: float
    caps: Caps


def kda_step(projected: Tensor, weights: KDAWeights, windows: Tensor, states: Tensor, slots: Tensor) -> Tensor:
    _, heads, width, _ = states.shape
    channels = heads * width
    qkv, decay, gate, beta = projected[:, : 5 * channels + heads].split([3 * channels, channels, channels, heads], 1)

    window = torch.cat([windows.index_select(0, slots), qkv[:, None]], 1)
    windows.index_copy_(0, slots, window[:, 1:])
    q, k, v = F.silu((window * weights.filters).sum(1)).unflatten(1, (3, heads, width)).unbind(1)
    decay, gate = decay.unflatten(1, (heads, width)), gate.unflatten(1, (heads, width))
    q, k, v, g, beta = activate(q, k, v, decay, beta, weights.A_log, weights.dt_bias, weights.lower_bound)

    # Both products read the decayed state, so that it is passed over once: qᵀ(S + k uᵀ) = qᵀS + (q · k) u.
    state = states.index_select(0, slots).mul_(g.exp()[..., None])
    recalled, out = (torch.stack([k, q], 2) @ state).unbind(2)
    written = beta[..., None] * (v - recalled)
    states.index_copy_(0, slots, state.addcmul_(k[..., None], written[:, :, None]))
    out = out.addcmul((q * k).sum(-1, keepdim=True), written)
    return gated_rms_norm(out, gate, weights.gain, weights.eps).flatten(1).to(projected.dtype)


def paged_attention(
    q_latent: Tensor, q_shared: Tensor, pages: Tensor, table: Tensor, positions: Tensor, scale: float
) -> Tensor:
    rows = pages.index_select(0, table.flatten()).view(len(table), 1, -1, pages.shape[2])
    visible = torch.arange(rows.shape[2], device=rows.device) <= positions[:, None, None, None]
    # The heads stand where queries would, since they share their keys.
    q = torch.cat([q_latent, q_shared], -1)[:, None]
    return F.scaled_dot_product_attention(q, rows, rows, visible, scale=scale)[:, 0, :, : q_latent.shape[2]]


def step_experts(x: Tensor, experts: Tensor, shares: Tensor, weights: ExpertWeights, shared: Tensor) -> Tensor:
    mixed = routed_experts(x, experts, shares, weights.gate_proj, weights.up_proj, weights.down_proj, weights.caps)
    if weights.gain is not None:
        mixed = rms_norm(mixed, weights.gain, weights.eps)
    gate, up = shared.tensor_split(2, 1)
    return torch.cat([mixed, glu(gate, up, weights.caps)], 1)
