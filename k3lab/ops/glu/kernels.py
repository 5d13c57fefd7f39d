"""SiTU-GLU and SwiGLU in Triton: one pass forward and one backward, over tiles of rows × columns.

Rows may be strided, so that gate and up can be slices of one projection. The expert kernels use `activate` too.
"""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from k3lab.ops.glu.reference import Caps
from k3lab.ops.joint_gradient import gradient_place
from k3lab.ops.recompute import recomputable

ROWS, COLUMNS = 16, 128


@triton.jit
def _tanh(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype == tl.bfloat16:
        # One instruction, whose relative error of 2⁻¹¹ is a quarter of the result's rounding.
        result = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        # Near zero the closed form cancels, and the series takes over.
        square = x * x
        series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
        decay = tl.exp(-2 * tl.abs(x))
        result = tl.where(square < 0.04, series, tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay))
    return result


@triton.jit
def _sigmoid(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return 0.5 + 0.5 * _tanh(0.5 * x, dtype) if dtype == tl.bfloat16 else tl.sigmoid(x)


@triton.jit
def _soft_cap(x: tl.tensor, CAP: tl.constexpr, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if CAP is None:
        value, slope = x, 1.0
    else:
        squashed = _tanh(x * (1 / CAP), dtype)
        value, slope = CAP * squashed, 1 - squashed * squashed
    return value, slope


@triton.jit
def activate(
    gate: tl.tensor, up: tl.tensor, GATE_CAP: tl.constexpr, UP_CAP: tl.constexpr, dtype: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The activation and its derivatives by gate and by up, in float32, accurate enough to be stored as `dtype`."""
    gate, up = gate.to(tl.float32), up.to(tl.float32)
    capped_gate, gate_slope = _soft_cap(gate, GATE_CAP, dtype)
    capped_up, up_slope = _soft_cap(up, UP_CAP, dtype)
    sigmoid = _sigmoid(gate, dtype)
    opening = capped_gate * sigmoid
    return opening * capped_up, (gate_slope * sigmoid + opening * (1 - sigmoid)) * capped_up, opening * up_slope


@triton.jit
def _tile(num_rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, ...]:
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    rows = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return rows, columns, (rows < num_rows) & (columns < WIDTH)


@triton.jit(do_not_specialize=["num_rows"])
def glu_forward(
    gate_ptr: tl.tensor, up_ptr: tl.tensor, out_ptr: tl.tensor,
    gate_stride: tl.tensor, up_stride: tl.tensor, num_rows: tl.tensor,
    WIDTH: tl.constexpr, GATE_CAP: tl.constexpr, UP_CAP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns, inside = _tile(num_rows, WIDTH, ROWS, COLUMNS)
    gate = tl.load(gate_ptr + rows * gate_stride + columns, inside)
    up = tl.load(up_ptr + rows * up_stride + columns, inside)
    out, _, _ = activate(gate, up, GATE_CAP, UP_CAP, gate.dtype)
    tl.store(out_ptr + rows * WIDTH + columns, out, inside)


@triton.jit(do_not_specialize=["num_rows"])
def glu_backward(
    gate_ptr: tl.tensor, up_ptr: tl.tensor, d_out_ptr: tl.tensor, d_gate_ptr: tl.tensor, d_up_ptr: tl.tensor,
    d_gate_stride: tl.tensor, d_up_stride: tl.tensor, gate_stride: tl.tensor, up_stride: tl.tensor, num_rows: tl.tensor,
    WIDTH: tl.constexpr, GATE_CAP: tl.constexpr, UP_CAP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns, inside = _tile(num_rows, WIDTH, ROWS, COLUMNS)
    gate = tl.load(gate_ptr + rows * gate_stride + columns, inside)
    up = tl.load(up_ptr + rows * up_stride + columns, inside)
    d_out = tl.load(d_out_ptr + rows * WIDTH + columns, inside).to(tl.float32)
    _, by_gate, by_up = activate(gate, up, GATE_CAP, UP_CAP, gate.dtype)
    tl.store(d_gate_ptr + rows * d_gate_stride + columns, d_out * by_gate, inside)
    tl.store(d_up_ptr + rows * d_up_stride + columns, d_out * by_up, inside)


def _launch(kernel: triton.JITFunction, gate: Tensor, up: Tensor, caps: Caps, *others: Tensor | int) -> None:
    num_rows, width = gate.shape
    grid = (-(-num_rows // ROWS) * -(-width // COLUMNS),)
    kernel[grid](gate, up, *others, gate.stride(0), up.stride(0), num_rows, width, *caps or (None, None), ROWS, COLUMNS)


def glu(gate: Tensor, up: Tensor, caps: Caps) -> Tensor:
    gate, up = (branch if branch.stride(1) == 1 else branch.contiguous() for branch in (gate, up))
    return recomputable(_Glu.apply(gate, up, caps), partial(_forward, caps=caps), gate, up)


def _forward(gate: Tensor, up: Tensor, caps: Caps) -> Tensor:
    out = gate.new_empty(gate.shape)
    _launch(glu_forward, gate, up, caps, out)
    return out


class _Glu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, caps: Caps) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.caps, ctx.places = caps, (gradient_place(gate), gradient_place(up))
        return _forward(gate, up, caps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        d_gate, d_up = (place() for place in ctx.places)
        _launch(glu_backward, gate, up, ctx.caps, d_out.contiguous(), d_gate, d_up, d_gate.stride(0), d_up.stride(0))
        return d_gate, d_up, None
