"""Microscaling in Triton: one pass that reads each group once, and agrees with the reference bit for bit."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3lab.ops.microscaling.reference import GROUP_SIZE, SMALLEST_PEAK, Format

GROUPS_PER_PROGRAM = 64


@triton.jit
def _power_of_two_below(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["num_groups"])
def round_groups(
    x_ptr: tl.tensor, out_ptr: tl.tensor, num_groups: tl.tensor,
    STEP: tl.constexpr, FLOOR: tl.constexpr, CEILING: tl.constexpr, SMALLEST_PEAK: tl.constexpr,
    GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """STEP is relative to a value's power of two; FLOOR and CEILING are relative to that of its group's peak."""
    groups = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)[:, None]
    places, inside = groups * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :], groups < num_groups
    x = tl.load(x_ptr + places, inside, 0.0).to(tl.float32)
    size = tl.abs(x)
    peak = _power_of_two_below(tl.maximum(tl.max(size, 1, keep_dims=True), SMALLEST_PEAK))
    # Beside 2²³ steps, float32 has no room for a fraction of one, so the sum rounds to the nearest even step.
    offset = tl.maximum(_power_of_two_below(size), peak * FLOOR) * (STEP * 8388608.0)
    size = (size + offset) - offset
    size = tl.where(size > peak * CEILING, peak * CEILING, size)  # Unlike a minimum, this keeps NaN.
    tl.store(out_ptr + places, tl.where(x < 0, -size, size), inside)


def round_into(out: Tensor, x: Tensor, format: Format) -> Tensor:
    """Both are contiguous, and may be one tensor."""
    if num_groups := x.numel() // GROUP_SIZE:
        top = 2.0**format.max_exponent
        round_groups[(triton.cdiv(num_groups, GROUPS_PER_PROGRAM),)](
            x, out, num_groups, 2.0**-format.mantissa_bits, 2.0**format.min_exponent / top, format.largest / top,
            SMALLEST_PEAK, GROUPS_PER_PROGRAM, GROUP_SIZE,
        )  # fmt: skip
    return out


class FakeQuantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, format: Format) -> Tensor:
        return round_into(x.new_empty(x.shape), x.contiguous(), format)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        return d_out, None
