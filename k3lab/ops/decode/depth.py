"""One site of Attention Residuals as one Triton kernel, for so few tokens that only the launch counts.

A program has one token. It scores the finished blocks afresh, several at a time, and mixes them by online softmax.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

VALUES_AT_ONCE = 8192


@triton.jit(do_not_specialize=["rows", "newest", "adds"])
def depth_step_kernel(
    sources: tl.tensor, output: tl.tensor, query: tl.tensor, gain: tl.tensor, out: tl.tensor,
    rows: tl.tensor, newest: tl.tensor, adds: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, SOURCES: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    inside, own = column < WIDTH, sources + (newest * rows + row) * WIDTH + column
    w, gains = tl.load(query + column, inside, 0.0), tl.load(gain + column, inside, 0.0)
    value = tl.load(output + row * WIDTH + column, inside, 0.0) + tl.load(own, inside & (adds != 0), 0.0)
    mixture = value.to(tl.float32)
    largest = tl.sum(mixture * w) * tl.rsqrt(tl.sum(mixture * mixture) / WIDTH + eps)
    tl.debug_barrier()  # A narrow row is read by more threads than write it.
    tl.store(own, value, inside)

    total = tl.full((), 1.0, tl.float32)
    for first in range(0, newest, SOURCES):
        source = first + tl.arange(0, SOURCES)[:, None]
        blocks = tl.load(sources + (source * rows + row) * WIDTH + column, (source < newest) & inside, 0.0)
        values = blocks.to(tl.float32)
        scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
        scores = tl.where(source < newest, tl.sum(values * w, 1, keep_dims=True) * scale, -float("inf"))
        new_largest = tl.maximum(largest, tl.max(scores))
        weights, fading = tl.exp(scores - new_largest), tl.exp(largest - new_largest)
        mixture = mixture * fading + tl.sum(weights * values, 0, keep_dims=True)
        total, largest = total * fading + tl.sum(weights), new_largest
    mixture /= total
    tl.store(out + row * WIDTH + column, mixture * tl.rsqrt(tl.sum(mixture * mixture) / WIDTH + eps) * gains, inside)


def depth_step(sources: Tensor, output: Tensor, adds: bool, query: Tensor, gain: Tensor, eps: float) -> Tensor:
    (count, rows, width), out = sources.shape, torch.empty_like(sources[0])
    block = triton.next_power_of_2(width)
    depth_step_kernel[(rows,)](
        sources, output.contiguous(), query, gain, out, rows, count - 1, int(adds), eps,
        width, block, max(1, min(8, VALUES_AT_ONCE // block)), num_warps=max(1, min(16, block // 256)),
    )  # fmt: skip
    return out
