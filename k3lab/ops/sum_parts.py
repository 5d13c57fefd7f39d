"""Adds up the parts of a weight's gradient that a kernel's programs wrote. `Tensor.sum` is slow on this shape."""

import triton
import triton.language as tl
from torch import Tensor

ROWS, COLUMNS = tl.constexpr(256), tl.constexpr(32)


@triton.jit(do_not_specialize=["rows"])
def _sum_parts_kernel(parts: tl.tensor, total: tl.tensor, rows: int, columns: int) -> None:
    column = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, rows, ROWS):
        row = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
        sums += tl.load(parts + row * columns + column[None, :], (row < rows) & (column < columns)[None, :], 0.0)
    tl.store(total + column, tl.sum(sums, 0), column < columns)


def sum_parts(parts: Tensor, out: Tensor | None = None) -> Tensor:
    """`parts.sum(0)` for a contiguous float32 tensor of some hundred parts."""
    total = parts.new_empty(parts.shape[1:]) if out is None else out
    grid = (triton.cdiv(total.numel(), COLUMNS.value),)
    _sum_parts_kernel[grid](parts, total, len(parts), total.numel(), num_warps=8)
    return total
