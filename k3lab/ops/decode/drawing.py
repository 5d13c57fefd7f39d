"""Drawing a token in Triton. A program passes over its row three times: the largest logit, the sum, the search."""

import torch
import triton
import triton.language as tl
from torch import Tensor

MAX_BLOCK = 8192


@triton.jit
def _allowed(logits: tl.tensor, banned: tl.tensor, token: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    values = tl.load(logits + token, token < VOCABULARY, -float("inf")).to(tl.float32)
    return tl.where(tl.load(banned + token, token < VOCABULARY, 0) != 0, -float("inf"), values)


@triton.jit
def draw_kernel(
    logits: tl.tensor, banned: tl.tensor, temperatures: tl.tensor, uniforms: tl.tensor,
    tokens: tl.tensor, log_probs: tl.tensor, STRIDE: tl.constexpr, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    own, temperature = logits + row * VOCABULARY, tl.load(temperatures + row * STRIDE)
    uniform, sharpness = tl.load(uniforms + row * STRIDE), 1 / tl.where(temperature > 0, temperature, 1.0)

    best, where = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, VOCABULARY, BLOCK):
        values = _allowed(own, banned, first + lane, VOCABULARY)
        best, where = tl.where(values > best, values, best), tl.where(values > best, first + lane, where)
    largest = tl.max(best)
    likeliest = tl.min(tl.where(best == largest, where, VOCABULARY))

    sums = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, VOCABULARY, BLOCK):
        sums += tl.exp((_allowed(own, banned, first + lane, VOCABULARY) - largest) * sharpness)
    total = tl.sum(sums)

    left, found = uniform * total, tl.full((BLOCK,), VOCABULARY, tl.int32)
    for first in range(0, VOCABULARY, BLOCK):
        mass = tl.exp((_allowed(own, banned, first + lane, VOCABULARY) - largest) * sharpness)
        found = tl.minimum(found, tl.where((tl.cumsum(mass, 0) > left) & (mass > 0), first + lane, VOCABULARY))
        left -= tl.sum(mass)
    drawn = tl.min(found)
    token = tl.where((temperature > 0) & (drawn < VOCABULARY), drawn, likeliest)  # Rounding may run off the end.
    tl.store(tokens + row, token)
    tl.store(log_probs + row, (tl.load(own + token).to(tl.float32) - largest) * sharpness - tl.log(total))


def draw(logits: Tensor, banned: Tensor, temperatures: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    rows, vocabulary = logits.shape
    tokens, log_probs = logits.new_empty(rows, dtype=torch.int64), logits.new_empty(rows, dtype=torch.float32)
    block = min(MAX_BLOCK, triton.next_power_of_2(vocabulary))
    draw_kernel[(rows,)](
        logits.contiguous(), banned.view(torch.int8), temperatures, uniforms, tokens, log_probs,
        uniforms.stride(0), vocabulary, block, num_warps=max(1, block // 512),
    )  # fmt: skip
    return tokens, log_probs
