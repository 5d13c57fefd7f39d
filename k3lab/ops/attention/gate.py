"""MLA's output gate σ(g) ⊙ x in one pass each way. A program takes BLOCK elements of the flattened tensors."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from k3lab.ops.joint_gradient import gradient_place
from k3lab.ops.recompute import recomputable

ELEMENTS_PER_PROGRAM = 2048


@triton.jit(do_not_specialize=["rows"])
def gate_forward(
    x: tl.tensor, logits: tl.tensor, out: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < rows.to(tl.int64) * WIDTH
    gate = tl.sigmoid(tl.load(logits + offsets, inside, other=0.0).to(tl.float32))
    tl.store(out + offsets, gate * tl.load(x + offsets, inside, other=0.0), inside)


@triton.jit(do_not_specialize=["rows"])
def gate_backward(
    x: tl.tensor,
    logits: tl.tensor,
    out_grad: tl.tensor,
    x_grad: tl.tensor,
    logits_grad: tl.tensor,
    logits_grad_stride: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < rows.to(tl.int64) * WIDTH
    value = tl.load(x + offsets, inside, other=0.0)
    gate = tl.sigmoid(tl.load(logits + offsets, inside, other=0.0).to(tl.float32))
    grad = gate * tl.load(out_grad + offsets, inside, other=0.0)
    tl.store(x_grad + offsets, grad, inside)
    tl.store(logits_grad + offsets // WIDTH * logits_grad_stride + offsets % WIDTH, grad * (1.0 - gate) * value, inside)


def sigmoid_gate(x: Tensor, logits: Tensor) -> Tensor:
    x, logits = x.contiguous(), logits.contiguous()
    return recomputable(_SigmoidGate.apply(x, logits), _gated, x, logits)


def _gated(x: Tensor, logits: Tensor) -> Tensor:
    out = torch.empty_like(x, dtype=torch.result_type(x, logits))
    _launch(gate_forward, x, logits, out)
    return out


class _SigmoidGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, logits: Tensor) -> Tensor:
        ctx.save_for_backward(x, logits)
        ctx.new_logits_grad = gradient_place(logits)
        return _gated(x, logits)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor, Tensor]:
        x, logits = ctx.saved_tensors
        x_grad, logits_grad = torch.empty_like(x), ctx.new_logits_grad()
        _launch(gate_backward, x, logits, out_grad.contiguous(), x_grad, logits_grad, logits_grad.stride(0))
        return x_grad, logits_grad


def _launch(kernel: triton.JITFunction, x: Tensor, *others: Tensor | int) -> None:
    grid = (-(-x.numel() // ELEMENTS_PER_PROGRAM),)
    kernel[grid](x, *others, len(x), x.shape[1:].numel(), ELEMENTS_PER_PROGRAM)
