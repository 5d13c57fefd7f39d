"""RMSNorm with a float32 gain over rows that may be strided, which PyTorch's fused kernel would copy or upcast.

A program holds a few whole rows. In backward a fixed number of programs stride over the rows, recomputing the RMS,
and each sums its own gradient of the gain.
"""

from functools import cache, partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from k3lab.ops.card import card
from k3lab.ops.recompute import recomputable
from k3lab.ops.sum_parts import sum_parts


@triton.jit(do_not_specialize=["rows"])
def rms_norm_forward(
    x: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    value = tl.load(x + row * stride + column, inside, other=0.0).to(tl.float32)
    scale = tl.load(gain + column, column < WIDTH, other=0.0).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(value * value, 1, keep_dims=True) / WIDTH + eps)
    tl.store(out + row * WIDTH + column, value * inverse_rms * scale, inside)


@triton.jit(do_not_specialize=["rows"])
def rms_norm_backward(
    x: tl.tensor,
    gain: tl.tensor,
    out_grad: tl.tensor,
    x_grad: tl.tensor,
    gain_grads: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    program, column = tl.program_id(0), tl.arange(0, COLUMNS)[None, :]
    scale = tl.load(gain + column, column < WIDTH, other=0.0).to(tl.float32)
    gain_grad = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(program * ROWS, rows, tl.num_programs(0) * ROWS):
        row = start + tl.arange(0, ROWS)[:, None].to(tl.int64)
        inside = (row < rows) & (column < WIDTH)
        value = tl.load(x + row * stride + column, inside, other=0.0).to(tl.float32)
        grad = tl.load(out_grad + row * WIDTH + column, inside, other=0.0).to(tl.float32)
        mean_square = tl.sum(value * value, 1, keep_dims=True) / WIDTH
        inverse_rms = tl.rsqrt(tl.where(row < rows, mean_square + eps, 1.0))
        unit = value * inverse_rms
        gain_grad += grad * unit
        grad *= scale
        grad -= unit * (tl.sum(grad * unit, 1, keep_dims=True) / WIDTH)
        tl.store(x_grad + row * WIDTH + column, grad * inverse_rms, inside)
    tl.store(gain_grads + program * WIDTH + column, tl.sum(gain_grad, 0, keep_dims=True), column < WIDTH)


@cache
def _tile(width: int) -> dict[str, int]:
    columns = triton.next_power_of_2(width)
    return {"WIDTH": width, "ROWS": max(1, 2048 // columns), "COLUMNS": columns, "num_warps": max(4, columns // 512)}


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    rows, gain = x.reshape(-1, len(gain)), gain.contiguous()
    rows = rows if rows.stride(1) == 1 else rows.contiguous()
    return recomputable(_RMSNorm.apply(rows, gain, eps), partial(_normalised, eps=eps), rows, gain).view(x.shape)


def _normalised(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    out, tile = x.new_empty(x.shape), _tile(len(gain))
    rms_norm_forward[(-(-len(x) // tile["ROWS"]),)](x, gain, out, x.stride(0), len(x), eps, **tile)
    return out


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        ctx.eps = eps
        ctx.save_for_backward(x, gain)
        return _normalised(x, gain, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, gain = ctx.saved_tensors
        tile = _tile(len(gain))
        programs = min(-(-len(x) // tile["ROWS"]), card(x.device).multiprocessors * 16 // tile["num_warps"])
        x_grad, gain_grads = x.new_empty(out_grad.shape), x.new_empty(programs, len(gain), dtype=torch.float32)
        rms_norm_backward[(programs,)](
            x, gain, out_grad.contiguous(), x_grad, gain_grads, x.stride(0), len(x), ctx.eps, **tile
        )
        return x_grad, sum_parts(gain_grads), None
