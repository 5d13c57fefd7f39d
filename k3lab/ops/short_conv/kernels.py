"""The short convolution and its SiLU, forward and backward; only the input is kept for the backward pass.

A program takes a block of channels and a few strips of tokens. Each thread walks along its strip with the last three
inputs in registers, and in the backward pass their unfinished gradients too, so every value is loaded and activated
once. Loads cannot pass stores, so those of a group of steps are issued together. Each backward program writes its own
part of the weight's gradient.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from k3lab.ops.documents import Documents
from k3lab.ops.joint_gradient import gradient_place
from k3lab.ops.recompute import recomputable
from k3lab.ops.short_conv.interface import MAX_TAPS
from k3lab.ops.sigmoid import sigmoid
from k3lab.ops.strides import with_dense_rows
from k3lab.ops.sum_parts import sum_parts

FORWARD = {"STRIPS": 4, "STEPS": 16, "BLOCK": 128, "GROUP": 8, "num_warps": 4}
BACKWARD = {"STRIPS": 4, "STEPS": 32, "BLOCK": 64, "GROUP": 16, "num_warps": 4}
LAGS = tl.constexpr(MAX_TAPS - 1)


@triton.jit
def _load_taps(weight: tl.tensor, channel: tl.tensor, in_range: tl.tensor, TAPS: tl.constexpr) -> list[tl.tensor]:
    """The weights that meet the input 0, 1, 2 and 3 tokens back: zero beyond the filter's length."""
    last = weight + channel * TAPS + (TAPS - 1)
    return [tl.load(last - lag, in_range & (lag < TAPS), 0.0).to(tl.float32) for lag in (0, 1, 2, 3)]


@triton.jit
def _load_rows(first: tl.tensor, token: tl.tensor, stride: int, tokens: int, in_range: tl.tensor) -> tl.tensor:
    return tl.load(first + token * stride, (token >= 0) & (token < tokens) & in_range, 0)


@triton.jit(do_not_specialize=["tokens"])
def _conv_forward_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    positions: tl.tensor,
    y: tl.tensor,
    tokens: int,
    stride: int,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    STRIPS: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (CHANNELS + BLOCK - 1) // BLOCK
    start = ((tl.program_id(0) // BLOCKS).to(tl.int64) * STRIPS + tl.arange(0, STRIPS)[:, None]) * STEPS
    channel = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)[None, :]
    in_range = channel < CHANNELS
    w0, w1, w2, w3 = _load_taps(weight, channel, in_range, TAPS)
    x1, x2, x3 = [_load_rows(x + channel, start - lag, stride, tokens, in_range).to(tl.float32) for lag in (1, 2, 3)]

    for first in range(0, STEPS, GROUP):
        inputs, places = (), ()  # type: tuple[tl.tensor, ...], tuple[tl.tensor, ...]
        for ahead in tl.static_range(GROUP):
            token = start + first + ahead
            inputs += (_load_rows(x + channel, token, stride, tokens, in_range),)
            places += (tl.load(positions + token, token < tokens, 0),)
        for ahead in tl.static_range(GROUP):
            token, x0, position = start + first + ahead, inputs[ahead].to(tl.float32), places[ahead]
            x1 = tl.where(position >= 1, x1, 0.0)
            x2 = tl.where(position >= 2, x2, 0.0)
            x3 = tl.where(position >= 3, x3, 0.0)
            total = w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
            tl.store(y + token * CHANNELS + channel, total * sigmoid(total), (token < tokens) & in_range)
            x1, x2, x3 = x0, x1, x2


@triton.jit(do_not_specialize=["tokens"])
def _conv_backward_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    positions: tl.tensor,
    d_y: tl.tensor,
    d_x: tl.tensor,
    d_weight: tl.tensor,
    tokens: int,
    stride: int,
    d_x_stride: int,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    STRIPS: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """A strip owns STEPS - 3 tokens, and walks three further to finish their gradients."""
    BLOCKS: tl.constexpr = (CHANNELS + BLOCK - 1) // BLOCK
    part = (tl.program_id(0) // BLOCKS).to(tl.int64)
    start = (part * STRIPS + tl.arange(0, STRIPS)[:, None]) * (STEPS - LAGS)
    channel = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)[None, :]
    in_range = channel < CHANNELS
    w0, w1, w2, w3 = _load_taps(weight, channel, in_range, TAPS)
    x1, x2, x3 = [_load_rows(x + channel, start - lag, stride, tokens, in_range).to(tl.float32) for lag in (1, 2, 3)]
    zero = tl.zeros([STRIPS, BLOCK], tl.float32)
    d_x1, d_x2, d_x3, d_w0, d_w1, d_w2, d_w3 = zero, zero, zero, zero, zero, zero, zero

    for first in range(0, STEPS, GROUP):
        inputs, upstream, places = (), (), ()  # type: tuple[Any, ...], tuple[Any, ...], tuple[Any, ...]
        for ahead in tl.static_range(GROUP):
            token = start + first + ahead
            inputs += (_load_rows(x + channel, token, stride, tokens, in_range),)
            upstream += (_load_rows(d_y + channel, token, CHANNELS, tokens, in_range),)
            places += (tl.load(positions + token, token < tokens, 0),)
        for ahead in tl.static_range(GROUP):
            step, x0, position = first + ahead, inputs[ahead].to(tl.float32), places[ahead]
            x1 = tl.where(position >= 1, x1, 0.0)
            x2 = tl.where(position >= 2, x2, 0.0)
            x3 = tl.where(position >= 3, x3, 0.0)
            total = w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
            gate = sigmoid(total)
            d_total = upstream[ahead] * gate * (1 + total * (1 - gate))
            finished = tl.where(position >= 3, d_x3 + w3 * d_total, d_x3)
            token = start + step - LAGS
            tl.store(d_x + token * d_x_stride + channel, finished, (step >= LAGS) & (token < tokens) & in_range)
            d_x3 = tl.where(position >= 2, d_x2 + w2 * d_total, d_x2)
            d_x2 = tl.where(position >= 1, d_x1 + w1 * d_total, d_x1)
            d_x1 = w0 * d_total
            owned = tl.where(step < STEPS - LAGS, d_total, 0.0)
            d_w0, d_w1, d_w2, d_w3 = d_w0 + owned * x0, d_w1 + owned * x1, d_w2 + owned * x2, d_w3 + owned * x3
            x1, x2, x3 = x0, x1, x2

    by_lag = (d_w0, d_w1, d_w2, d_w3)
    for lag in tl.static_range(TAPS):
        summed = tl.sum(by_lag[lag], 0, keep_dims=True)
        tl.store(d_weight + (part * TAPS + (TAPS - 1 - lag)) * CHANNELS + channel, summed, in_range)


def _forward(x: Tensor, weight: Tensor, positions: Tensor) -> Tensor:
    tokens, channels = x.shape
    y = x.new_empty(x.shape)
    grid = (triton.cdiv(tokens, FORWARD["STRIPS"] * FORWARD["STEPS"]) * triton.cdiv(channels, FORWARD["BLOCK"]),)
    _conv_forward_kernel[grid](x, weight, positions, y, tokens, x.stride(0), channels, weight.size(2), **FORWARD)
    return y


class _ShortConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, positions: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, positions)
        ctx.new_d_x = gradient_place(x)
        return _forward(x, weight, positions)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, positions = ctx.saved_tensors
        (tokens, channels), taps = x.shape, weight.size(2)
        parts = triton.cdiv(tokens, BACKWARD["STRIPS"] * (BACKWARD["STEPS"] - LAGS.value))
        d_x, d_weight = ctx.new_d_x(), x.new_empty(parts, taps, channels, dtype=torch.float32)
        _conv_backward_kernel[(parts * triton.cdiv(channels, BACKWARD["BLOCK"]),)](
            *(x, weight, positions, d_y.contiguous(), d_x, d_weight),
            *(tokens, x.stride(0), d_x.stride(0), channels, taps),
            **BACKWARD,
        )
        return d_x, sum_parts(d_weight).T[:, None], None


def short_conv(x: Tensor, weight: Tensor, documents: Documents) -> Tensor:
    inputs = (with_dense_rows(x), weight.contiguous(), documents.positions)
    return recomputable(_ShortConv.apply(*inputs), _forward, *inputs)
