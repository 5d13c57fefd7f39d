"""Expert loads and the Quantile Balancing histogram in one Triton kernel.

A program takes a block of tokens and adds to both tables with integer atomics, so the result is deterministic.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3lab.ops.routing.reference import Routing

TOKENS_PER_PROGRAM = 32
EXPERTS_PER_STEP = 128


@triton.jit(do_not_specialize=["num_tokens"], do_not_specialize_on_alignment=["mask_ptr"])
def count_tokens(
    experts_ptr: tl.tensor, scores_ptr: tl.tensor, cutoff_ptr: tl.tensor, bias_ptr: tl.tensor, mask_ptr: tl.tensor,
    load_ptr: tl.tensor, histogram_ptr: tl.tensor, num_tokens: tl.tensor,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, BINS: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_K: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    counted = tokens < num_tokens
    if mask_ptr is not None:
        counted &= tl.load(mask_ptr + tokens, counted, 0) != 0

    everyone, places = tl.arange(0, BLOCK_E), tl.arange(0, BLOCK_K)[None, :]
    choices = tl.load(experts_ptr + tokens * TOP_K + places, counted & (places < TOP_K), -1).to(tl.int32).ravel()
    load = tl.histogram(choices, BLOCK_E, choices >= 0)
    tl.atomic_add(load_ptr + everyone, load, load > 0, sem="relaxed")

    bias = tl.load(bias_ptr + tl.minimum(everyone, EXPERTS - 1)).to(tl.float32)
    low, width = tl.min(bias) - 1, tl.div_rn(tl.max(bias) - tl.min(bias) + 2, BINS * 1.0)
    cutoff = tl.load(cutoff_ptr + tokens, counted, 0.0)
    for first in range(0, EXPERTS, STEP):
        experts = first + tl.arange(0, STEP)[None, :]
        inside = counted & (experts < EXPERTS)
        position = tl.div_rn(cutoff - tl.load(scores_ptr + tokens * EXPERTS + experts, inside, 0.0) - low, width)
        bins = tl.where(position > 0, tl.minimum(position, BINS - 1), 0).to(tl.int32)  # NaN goes to bin 0.
        tl.atomic_add(histogram_ptr + experts * BINS + bins, 1, inside, sem="relaxed")


def count_routing(routing: Routing, bias: Tensor, token_mask: Tensor | None, num_bins: int) -> tuple[Tensor, Tensor]:
    (num_tokens, top_k), num_experts = routing.experts.shape, len(bias)
    block_e = max(32, 1 << (num_experts - 1).bit_length())
    load = bias.new_zeros(num_experts, dtype=torch.int32)
    histogram = load.new_zeros(num_experts, num_bins)
    count_tokens[(-(-num_tokens // TOKENS_PER_PROGRAM),)](
        routing.experts.contiguous(), routing.scores.contiguous(), routing.cutoff.contiguous(), bias.contiguous(),
        None if token_mask is None else token_mask.contiguous(), load, histogram, num_tokens,
        num_experts, top_k, num_bins,
        TOKENS_PER_PROGRAM, block_e, 1 << (top_k - 1).bit_length(),
        min(EXPERTS_PER_STEP, block_e),
    )  # fmt: skip
    return load, histogram
