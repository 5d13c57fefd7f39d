"""Cross-entropy of a chunk of logits in Triton, leaving their gradient in their place.

A program takes one token. It walks the row once for the log-sum-exp and again, now from cache, for the gradient.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3lab.ops.cross_entropy.reference import IGNORE_INDEX

BLOCK, WARPS = 16384, 16


@triton.jit(do_not_specialize_on_alignment=["targets_ptr"])
def softmax_loss(
    logits_ptr: tl.tensor, targets_ptr: tl.tensor, losses_ptr: tl.tensor,
    VOCABULARY: tl.constexpr, IGNORED: tl.constexpr, DIFFERENTIATE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    row_ptr = logits_ptr + token * VOCABULARY
    target = tl.load(targets_ptr + token)
    # A target outside the vocabulary cannot raise here, so it makes the loss NaN.
    target_logit = tl.load(row_ptr + target, (target >= 0) & (target < VOCABULARY), float("nan")).to(tl.float32)

    peak, total = -float("inf"), 0.0
    for first in range(0, VOCABULARY, BLOCK):
        words = first + tl.arange(0, BLOCK)
        logits = tl.load(row_ptr + words, words < VOCABULARY, -float("inf")).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(logits))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(logits - new_peak))
        peak = new_peak
    log_total = peak + tl.log(total)
    tl.store(losses_ptr + token, tl.where(target == IGNORED, 0.0, log_total - target_logit))

    if DIFFERENTIATE:
        tl.debug_barrier()  # The target's logit is read before any thread overwrites it.
        for first in range(0, VOCABULARY, BLOCK):
            words = first + tl.arange(0, BLOCK)
            logits = tl.load(row_ptr + words, words < VOCABULARY, 0.0).to(tl.float32)
            gradient = tl.exp(logits - log_total) - (words == target.to(tl.int32)).to(tl.float32)
            tl.store(row_ptr + words, tl.where(target == IGNORED, 0.0, gradient), words < VOCABULARY)


def cross_entropy_(logits: Tensor, targets: Tensor, differentiate: bool) -> Tensor:
    num_tokens, vocabulary = logits.shape
    losses = logits.new_empty(num_tokens, dtype=torch.float32)
    block = min(BLOCK, 1 << (vocabulary - 1).bit_length())
    softmax_loss[(num_tokens,)](
        logits, targets.contiguous(), losses, vocabulary, IGNORE_INDEX, differentiate, block,
        num_warps=max(1, WARPS * block // BLOCK),
    )  # fmt: skip
    return losses
