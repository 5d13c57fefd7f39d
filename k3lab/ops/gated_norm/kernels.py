"""The gated RMS norm, forward and backward; only the inputs are kept for the backward pass.

A row is one head of one token, and a tile is as many whole rows as make TILE_ELEMENTS. A backward program takes
several tiles, so that the parts of the gain's gradient stay few.
"""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from k3lab.ops.joint_gradient import gradient_place
from k3lab.ops.recompute import recomputable
from k3lab.ops.sigmoid import sigmoid
from k3lab.ops.strides import with_dense_rows

TILE_ELEMENTS = 2048
BACKWARD_TILES = 4


@triton.jit
def _rows_of(tile: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def _strided(row: tl.tensor, token_stride: int, HEADS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return row // HEADS * token_stride + row % HEADS * WIDTH


@triton.jit
def _load_tile(
    o: tl.tensor,
    gate_logits: tl.tensor,
    tile: tl.tensor,
    rows: int,
    gate_stride: int,
    eps: float,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The tile's normalised rows, their scale, their gate, and their offsets and mask in a dense tensor."""
    row, channel = _rows_of(tile, ROWS), tl.arange(0, BLOCK)[None, :]
    offsets, mask = row * WIDTH + channel, (row < rows) & (channel < WIDTH)
    x = tl.load(o + offsets, mask, 0.0).to(tl.float32)
    logits = tl.load(gate_logits + _strided(row, gate_stride, HEADS, WIDTH) + channel, mask, 0.0)
    scale = tl.where(row < rows, tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps), 0.0)
    return x * scale, scale, sigmoid(logits.to(tl.float32)), offsets, mask


@triton.jit(do_not_specialize=["rows"])
def _gated_norm_forward_kernel(
    o: tl.tensor,
    gate_logits: tl.tensor,
    gain: tl.tensor,
    y: tl.tensor,
    rows: int,
    gate_stride: int,
    eps: float,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    channel = tl.arange(0, BLOCK)[None, :]
    gains = tl.load(gain + channel, channel < WIDTH, 0.0).to(tl.float32)
    tile = tl.program_id(0)
    unit, _, gate, offsets, mask = _load_tile(o, gate_logits, tile, rows, gate_stride, eps, HEADS, WIDTH, ROWS, BLOCK)
    tl.store(y + offsets, gate * unit * gains, mask)


@triton.jit(do_not_specialize=["rows"])
def _gated_norm_backward_kernel(
    o: tl.tensor,
    gate_logits: tl.tensor,
    gain: tl.tensor,
    d_y: tl.tensor,
    d_o: tl.tensor,
    d_gate_logits: tl.tensor,
    d_gain: tl.tensor,
    rows: int,
    gate_stride: int,
    d_gate_stride: int,
    eps: float,
    TILES: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    channel = tl.arange(0, BLOCK)[None, :]
    gains = tl.load(gain + channel, channel < WIDTH, 0.0).to(tl.float32)
    d_gains = tl.zeros([ROWS, BLOCK], tl.float32)
    for step in range(TILES):
        tile = tl.program_id(0) * TILES + step
        unit, scale, gate, offsets, mask = _load_tile(
            o, gate_logits, tile, rows, gate_stride, eps, HEADS, WIDTH, ROWS, BLOCK
        )
        d_normed = tl.load(d_y + offsets, mask, 0.0) * gate
        d_gains += d_normed * unit
        d_unit = d_normed * gains
        in_d_gate = _strided(_rows_of(tile, ROWS), d_gate_stride, HEADS, WIDTH) + channel
        tl.store(d_gate_logits + in_d_gate, d_unit * unit * (1 - gate), mask)
        tl.store(d_o + offsets, (d_unit - unit * (tl.sum(d_unit * unit, 1, keep_dims=True) / WIDTH)) * scale, mask)
    tl.store(
        d_gain + tl.program_id(0).to(tl.int64) * WIDTH + channel, tl.sum(d_gains, 0, keep_dims=True), channel < WIDTH
    )


def _tiling(o: Tensor) -> dict[str, int]:
    _, heads, width = o.shape
    block = triton.next_power_of_2(width)
    return {"HEADS": heads, "WIDTH": width, "ROWS": max(1, TILE_ELEMENTS // block), "BLOCK": block}


def _forward(o: Tensor, gate_logits: Tensor, gain: Tensor, eps: float) -> Tensor:
    rows, tiling, y = o.size(0) * o.size(1), _tiling(o), o.new_empty(o.shape)
    grid = (triton.cdiv(rows, tiling["ROWS"]),)
    _gated_norm_forward_kernel[grid](o, gate_logits, gain, y, rows, gate_logits.stride(0), eps, **tiling)
    return y


class _GatedRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, o: Tensor, gate_logits: Tensor, gain: Tensor, eps: float) -> Tensor:
        ctx.eps, ctx.new_d_gate_logits = eps, gradient_place(gate_logits)
        ctx.save_for_backward(o, gate_logits, gain)
        return _forward(o, gate_logits, gain, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        o, gate_logits, gain = ctx.saved_tensors
        rows, tiling = o.size(0) * o.size(1), _tiling(o)
        parts = triton.cdiv(rows, tiling["ROWS"] * BACKWARD_TILES)
        d_o, d_gate_logits = torch.empty_like(o), ctx.new_d_gate_logits()
        d_gain = o.new_empty(parts, len(gain), dtype=torch.float32)
        _gated_norm_backward_kernel[(parts,)](
            *(o, gate_logits, gain, d_y.contiguous(), d_o, d_gate_logits, d_gain),
            *(rows, gate_logits.stride(0), d_gate_logits.stride(0), ctx.eps, BACKWARD_TILES),
            **tiling,
        )
        return d_o, d_gate_logits, d_gain.sum(0), None


def gated_rms_norm(o: Tensor, gate_logits: Tensor, gain: Tensor, eps: float) -> Tensor:
    inputs = (o.contiguous(), with_dense_rows(gate_logits), gain.contiguous())
    return recomputable(_GatedRmsNorm.apply(*inputs, eps), partial(_forward, eps=eps), *inputs)
