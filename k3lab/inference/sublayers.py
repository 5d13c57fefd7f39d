"""The built-in sublayers rearranged for decoding, where the time goes on launches and on reading weights.

Projections that share an input or an output become one product, in the compute dtype. Each class holds tensors that
are derived from its module's weights, and is tested against that module's `forward`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.utils._pytree import tree_flatten

from k3lab.model import Cache
from k3lab.model.backbone import Backbone
from k3lab.model.feed_forward import GatedFeedForward
from k3lab.model.kda import KimiDeltaAttention, ShortConvolution
from k3lab.model.layers import RMSNorm
from k3lab.model.mla import GatedMLA
from k3lab.model.moe import Experts, LatentMoE, Router
from k3lab.model.residuals import site_queries
from k3lab.ops.attention import sigmoid_gate
from k3lab.ops.decode import (
    ExpertWeights,
    KDAWeights,
    depth_step,
    kda_look_ahead,
    kda_replay,
    kda_step,
    paged_attention,
    step_experts,
)
from k3lab.ops.experts import routed_experts
from k3lab.ops.glu import glu
from k3lab.ops.microscaling import MXFP4, MXFP8, fake_quantize
from k3lab.ops.rms_norm import rms_norm
from k3lab.ops.rms_norm.reference import widened
from k3lab.ops.routing import route

ALIGNMENT = 16  # A product's rows are padded to a multiple of this, which cuBLAS and Triton need to load quickly.


class Rows(NamedTuple):
    """Where each row of a step stands in the cache."""

    cache: Cache
    slots: Tensor  # [rows]
    positions: Tensor  # [rows]: of the new token in its sequence
    places: Tensor  # [rows]: of its row in a pool of pages
    table: Tensor  # [rows, pages]


class KDAStep:
    def __init__(self, kda: KimiDeltaAttention, dtype: torch.dtype) -> None:
        self.kda = kda
        matrices = [kda.q_proj.weight, kda.k_proj.weight, kda.v_proj.weight]
        matrices += [_chained(kda.f_a_proj, kda.f_b_proj), _chained(kda.g_a_proj, kda.g_proj), kda.b_proj.weight]
        self.into, self.out = _stacked(matrices, dtype), kda.o_proj.weight.to(dtype)
        small = (widened(x).contiguous() for x in (kda.filters[:, 0].T, kda.A_log, kda.dt_bias, kda.o_norm.weight))
        filters, A_log, dt_bias, gain = small
        self.weights = KDAWeights(filters, A_log, dt_bias, gain, kda.lower_bound, kda.o_norm.eps)

    def __call__(self, x: Tensor, rows: Rows) -> Tensor:
        pools = self._pools(rows.cache)
        return F.linear(kda_step(F.linear(x, self.into), self.weights, *pools, rows.slots), self.out)

    def look_ahead(self, x: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        """For several tokens of each slot, without moving its state. Also returns what `replay` takes."""
        projected = F.linear(x, self.into).unflatten(0, (len(rows.slots), -1))
        out = kda_look_ahead(projected, self.weights, *self._pools(rows.cache), rows.slots)
        return F.linear(out.flatten(0, 1), self.out), projected

    def replay(self, projected: Tensor, cache: Cache, slots: Tensor, counts: Tensor) -> None:
        kda_replay(projected, self.weights, *self._pools(cache), slots, counts)

    def _pools(self, cache: Cache) -> tuple[Tensor, Tensor]:
        kda, (taps, channels), dtype, device = self.kda, self.weights.filters.shape, self.into.dtype, self.into.device
        windows = cache.states(kda.q_conv1d, (taps - 1, channels), dtype, device)
        return windows, cache.states(kda, kda.state_shape, torch.promote_types(dtype, torch.float32), device)


class MLAStep:
    """Keys and values are never expanded: q · (W_k c) = (W_kᵀ q) · c, and Σ p W_v c = W_v Σ p c."""

    def __init__(self, mla: GatedMLA, dtype: torch.dtype) -> None:
        self.mla = mla
        has_rank = isinstance(mla.q_a_proj, nn.Linear)
        layers = [mla.q_a_proj if has_rank else mla.q_proj, mla.kv_a_proj_with_mqa, mla.g_proj]
        matrices = [layer.weight for layer in layers if isinstance(layer, nn.Linear)]
        self.into, self.out = _stacked(matrices, dtype), mla.o_proj.weight.to(dtype)
        self.sizes = [len(matrices[0]), mla.latent_dim, mla.shared_dim, *map(len, matrices[2:])]
        self.q_proj = mla.q_proj.weight.to(dtype) if has_rank else None
        by_head = mla.kv_b_proj.weight.to(dtype).unflatten(0, (mla.num_heads, -1))
        self.keys, self.values = by_head.split([mla.content_dim, mla.value_dim], 1)

    def __call__(self, x: Tensor, rows: Rows) -> Tensor:
        mla = self.mla
        q, gate, pages = self.remember(x, rows.cache, rows.positions, rows.places)
        q_content, q_shared = q.split([mla.content_dim, mla.shared_dim], 2)
        q_latent = torch.bmm(q_content.transpose(0, 1), self.keys).transpose(0, 1)
        mixed = paged_attention(q_latent, q_shared, pages, rows.table, rows.positions, q.shape[2] ** -0.5)
        out = torch.bmm(mixed.transpose(0, 1), self.values.mT).transpose(0, 1).flatten(1)
        return F.linear(sigmoid_gate(out, *gate) if gate else out, self.out)

    def remember(
        self, x: Tensor, cache: Cache, positions: Tensor, places: Tensor
    ) -> tuple[Tensor, list[Tensor], Tensor]:
        """Write the tokens' rows. Returns their queries, the gate's logits if there is one, and the pool of pages."""
        mla = self.mla
        q, latent, shared_key, *gate = F.linear(x, self.into)[:, : sum(self.sizes)].split(self.sizes, 1)
        if self.q_proj is not None:
            q = F.linear(mla.q_a_layernorm(q), self.q_proj)
        q = q.unflatten(1, (mla.num_heads, -1))
        if mla.rope_theta is not None:
            q, shared_key = mla.rotated(q, shared_key, positions)
        row = torch.cat([mla.kv_a_layernorm(latent), shared_key], 1)
        pages = cache.rows(mla, row)
        pages.flatten(0, 1).index_copy_(0, places, row)
        return q, gate, pages


class MoEStep:
    def __init__(self, moe: LatentMoE, dtype: torch.dtype) -> None:
        experts, shared, norm = moe.experts, moe.shared_experts, moe.latent_norm
        self.moe, self.router_weight = moe, moe.router.weight.to(dtype)
        gate, up, down = (
            (fake_quantize(matrix, MXFP4) if experts.quantized else matrix).to(dtype).contiguous()
            for matrix in (experts.gate_proj, experts.up_proj, experts.down_proj)
        )
        gain, eps = (norm.weight, norm.eps) if isinstance(norm, RMSNorm) else (None, 0.0)
        self.weights = ExpertWeights(gate, up, down, gain, eps, experts.caps)
        if isinstance(moe.latent_down, nn.Linear) and isinstance(moe.latent_up, nn.Linear):
            into, out = [moe.latent_down.weight], [moe.latent_up.weight]
        else:
            into = out = [torch.eye(self.router_weight.shape[1], device=self.router_weight.device)]
        self.width = len(into[0])
        if shared:
            into, out = [*into, shared.gate_proj.weight, shared.up_proj.weight], [*out, shared.down_proj.weight]
        self.into, self.out = torch.cat([x.to(dtype) for x in into]), torch.cat([x.to(dtype) for x in out], 1)

    def __call__(self, x: Tensor, rows: Rows) -> Tensor:
        moe, router = self.moe, self.moe.router
        routing = route(
            x, self.router_weight, router.bias, router.top_k, renormalize=router.renormalize, scale=router.scale
        )
        latent, shared = F.linear(x, self.into).tensor_split([self.width], 1)
        if not moe.experts.quantized:
            return F.linear(step_experts(latent, routing.experts, routing.weights, self.weights, shared), self.out)
        mixed = routed_experts(latent, routing.experts, routing.weights, *self.weights[:3], self.weights.caps, MXFP8)
        hidden = [moe.latent_norm(mixed)]
        if moe.shared_experts:
            gate, up = shared.chunk(2, 1)
            hidden.append(glu(gate, up, moe.shared_experts.caps))
        return F.linear(torch.cat(hidden, 1), self.out)


class DenseStep:
    def __init__(self, dense: GatedFeedForward, dtype: torch.dtype) -> None:
        self.into = torch.cat([dense.gate_proj.weight.to(dtype), dense.up_proj.weight.to(dtype)])
        self.out, self.caps = dense.down_proj.weight.to(dtype), dense.caps

    def __call__(self, x: Tensor, rows: Rows) -> Tensor:
        gate, up = F.linear(x, self.into).chunk(2, 1)
        return F.linear(glu(gate, up, self.caps), self.out)


class HeadStep:
    def __init__(self, head: nn.Linear, dtype: torch.dtype) -> None:
        self.weight = head.weight.to(dtype)

    def __call__(self, x: Tensor, rows: Rows) -> Tensor:
        return F.linear(x, self.weight)


class DepthStep:
    """The residual stream: `output` is what the previous sublayer wrote, or the embedding before site 0."""

    def __init__(self, backbone: Backbone) -> None:
        sites, blocks = backbone.sites, backbone.sublayers_per_block
        self.gains, self.eps = widened(torch.stack([site.norm.weight for site in sites])), sites[0].norm.eps
        self.queries = None if blocks is None else site_queries(sites)
        # How many sources each site has. Plain residuals have one, the running sum.
        self.counts = [1] + [2 + block for block, size in enumerate(blocks or ()) for _ in range(size)]

    def open(self, embedding: Tensor) -> Tensor:
        return embedding.new_empty(self.counts[-1], *embedding.shape)

    def __call__(self, sources: Tensor, site: int, output: Tensor) -> Tensor:
        if self.queries is None:
            return rms_norm(sources[0].add_(output) if site else sources[0].copy_(output), self.gains[site], self.eps)
        count = self.counts[site]
        adds = site > 0 and count == self.counts[site - 1]
        return depth_step(sources[:count], output, adds, self.queries[site], self.gains[site], self.eps)

    def last_mixture(self, sources: Tensor) -> Tensor:
        """What the last site has read, normalised but without its gain."""
        ones = torch.ones_like(self.gains[-1])
        if self.queries is None:
            return rms_norm(sources[0], ones, self.eps)
        return depth_step(sources, sources[-1], False, self.queries[-1], ones, self.eps)


Step = KDAStep | MLAStep | MoEStep | DenseStep | HeadStep

_STEPS: dict[type, Callable[[Any, torch.dtype], Step]] = {
    KimiDeltaAttention: KDAStep,
    GatedMLA: MLAStep,
    LatentMoE: MoEStep,
    GatedFeedForward: DenseStep,
    nn.Linear: HeadStep,
}
_PARTS = {*_STEPS, Experts, Router, RMSNorm, ShortConvolution, nn.Identity}


def rearranged(module: nn.Module, dtype: torch.dtype) -> Step | None:
    """None for a module that must be called as it is, since it or a part of it is the user's own or has hooks."""
    return _STEPS[type_before_parametrizations(module)](module, dtype) if is_plain(module) else None


def overwrite(old: Step | DepthStep | None, new: Step | DepthStep | None, borrowed: set[int]) -> bool:
    """Make `old` equal to `new` at its own addresses. False if that cannot be done, or would write to `borrowed`."""
    if old is None or new is None:
        return False
    (kept, structure), (fresh, fresh_structure) = tree_flatten(vars(old)), tree_flatten(vars(new))
    if structure != fresh_structure:
        return False
    for target, source in zip(kept, fresh, strict=True):
        if not (isinstance(target, Tensor) and isinstance(source, Tensor)):
            if target != source:
                return False
        elif target.data_ptr() != source.data_ptr():
            if target.untyped_storage().data_ptr() in borrowed:
                return False
            target.copy_(source)
    return True


def is_plain(module: nn.Module) -> bool:
    """A parametrization, such as fake quantisation, counts as plain: reading the weight applies it."""
    return (
        type_before_parametrizations(module) in _PARTS
        and not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))
        and not (isinstance(module, nn.Linear) and module.bias is not None)
        and all(is_plain(child) for name, child in module.named_children() if name != "parametrizations")
    )


def _chained(first: nn.Module, second: nn.Linear) -> Tensor:
    return widened(second.weight) @ widened(first.weight) if isinstance(first, nn.Linear) else second.weight


def _stacked(matrices: list[Tensor], dtype: torch.dtype) -> Tensor:
    stacked = torch.cat([matrix.to(dtype) for matrix in matrices])
    return F.pad(stacked, (0, 0, 0, -len(stacked) % ALIGNMENT))
