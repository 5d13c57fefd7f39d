"""The router in Triton. cuBLAS makes float32 logits; one kernel turns them into scores, choices and weights.

A program holds all the scores of a few tokens and takes their maximum k + 1 times. It compares them as integers,
which a warp reduces in one instruction and which give NaN a place in the order.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from k3lab.ops import recompute
from k3lab.ops.joint_gradient import gradient_place
from k3lab.ops.projections import matmul_into

SCORES_PER_PROGRAM = 1024
LOWEST = tl.constexpr(-(2**31))
HIGHEST = tl.constexpr(2**31 - 1)


@triton.jit
def _flip_negatives(bits: tl.tensor) -> tl.tensor:
    """Turns a float's bits into an integer with the same order, and back."""
    return bits ^ ((bits >> 31) & HIGHEST)


@triton.jit(do_not_specialize=["num_tokens"])
def choose_experts(
    logits_ptr: tl.tensor, bias_ptr: tl.tensor,
    experts_ptr: tl.tensor, weights_ptr: tl.tensor, scores_ptr: tl.tensor, cutoff_ptr: tl.tensor, chosen_ptr: tl.tensor,
    num_tokens: tl.tensor, scale: tl.tensor, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    candidates, places = tl.arange(0, BLOCK_E)[None, :], tl.arange(0, BLOCK_K)[None, :]
    inside = (tokens < num_tokens) & (candidates < EXPERTS)
    scores = tl.sigmoid(tl.load(logits_ptr + tokens * EXPERTS + candidates, inside, 0.0))
    tl.store(scores_ptr + tokens * EXPERTS + candidates, scores, inside)

    biased = scores + tl.load(bias_ptr + candidates, candidates < EXPERTS, 0.0).to(tl.float32)
    keys = tl.where(biased == biased, _flip_negatives(biased.to(tl.int32, bitcast=True)), HIGHEST)
    keys = tl.where(candidates < EXPERTS, keys, LOWEST)
    experts = tl.zeros((BLOCK_T, BLOCK_K), tl.int32)
    best = tl.max(keys, 1, keep_dims=True)
    for place in range(TOP_K):
        winner = tl.min(tl.where(keys == best, candidates, BLOCK_E), 1, keep_dims=True)
        experts = tl.where(places == place, winner, experts)
        keys = tl.where(candidates == winner, LOWEST, keys)
        if place + 1 < EXPERTS:
            best = tl.max(keys, 1, keep_dims=True)
    tl.store(cutoff_ptr + tokens, _flip_negatives(best).to(tl.float32, bitcast=True), tokens < num_tokens)

    taken = (tokens < num_tokens) & (places < TOP_K)
    chosen = tl.where(taken, tl.sigmoid(tl.load(logits_ptr + tokens * EXPERTS + experts, taken, 0.0)), 0.0)
    weights = chosen / (tl.sum(chosen, 1, keep_dims=True) + 1e-20) if RENORMALIZE else chosen
    tl.store(experts_ptr + tokens * TOP_K + places, experts, taken)
    tl.store(weights_ptr + tokens * TOP_K + places, scale * weights, taken)
    tl.store(chosen_ptr + tokens * TOP_K + places, chosen, taken)


@triton.jit(do_not_specialize=["num_tokens"])
def choose_experts_backward(
    experts_ptr: tl.tensor, chosen_ptr: tl.tensor, d_weights_ptr: tl.tensor, d_logits_ptr: tl.tensor,
    num_tokens: tl.tensor, scale: tl.tensor, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    candidates, places = tl.arange(0, BLOCK_E)[None, :], tl.arange(0, BLOCK_K)[None, :]
    taken = (tokens < num_tokens) & (places < TOP_K)
    experts = tl.load(experts_ptr + tokens * TOP_K + places, taken, 0)
    chosen = tl.load(chosen_ptr + tokens * TOP_K + places, taken, 0.0)
    d_chosen = scale * tl.load(d_weights_ptr + tokens * TOP_K + places, taken, 0.0)
    if RENORMALIZE:
        total = tl.sum(chosen, 1, keep_dims=True) + 1e-20
        d_chosen = (d_chosen - tl.sum(d_chosen * chosen, 1, keep_dims=True) / total) / total

    tl.store(d_logits_ptr + tokens * EXPERTS + candidates, 0.0, (tokens < num_tokens) & (candidates < EXPERTS))
    tl.debug_barrier()  # Other threads overwrite some of those zeros.
    tl.store(d_logits_ptr + tokens * EXPERTS + experts, d_chosen * chosen * (1 - chosen), taken)


def _launch(kernel: triton.JITFunction, tensors: tuple[Tensor, ...], num_tokens: int, settings: tuple) -> None:
    _, num_experts, top_k, _ = settings
    block_e, block_k = 1 << (num_experts - 1).bit_length(), 1 << (top_k - 1).bit_length()
    block_t = max(4, SCORES_PER_PROGRAM // block_e)
    kernel[(-(-num_tokens // block_t),)](*tensors, num_tokens, *settings, block_t, block_e, block_k, num_warps=8)


class Route(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, top_k: int, renormalize: bool, scale: float
    ) -> tuple[Tensor, ...]:
        ctx.new_d_x = gradient_place(x)
        ctx.weight_dtype, weight = weight.dtype, weight.to(x.dtype)
        ctx.settings = (float(scale), len(weight), top_k, renormalize)
        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            logits = matmul_into(torch.float32, x, weight.T)
        experts = x.new_empty(len(x), top_k, dtype=torch.int64)
        weights, chosen = logits.new_empty(experts.shape), logits.new_empty(experts.shape)
        scores, cutoff = torch.empty_like(logits), logits.new_empty(len(x))
        tensors = (logits, bias.contiguous(), experts, weights, scores, cutoff, chosen)
        _launch(choose_experts, tensors, len(x), ctx.settings)
        recompute.save(ctx, x, weight, experts, chosen)
        ctx.mark_non_differentiable(experts, scores, cutoff)
        ctx.set_materialize_grads(False)
        return experts, weights, scores, cutoff

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: None, d_weights: Tensor, *__: None) -> tuple[Tensor | None, ...]:
        x, weight, experts, chosen = recompute.load(ctx)
        d_logits = x.new_empty(len(x), len(weight))
        _launch(choose_experts_backward, (experts, chosen, d_weights.contiguous(), d_logits), len(x), ctx.settings)
        d_x = torch.mm(d_logits, weight, out=ctx.new_d_x()) if ctx.needs_input_grad[0] else None
        d_weight = matmul_into(ctx.weight_dtype, d_logits.T, x) if ctx.needs_input_grad[1] else None
        return d_x, d_weight, None, None, None, None
