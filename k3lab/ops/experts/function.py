"""The routed experts' forward and backward passes, as launches of their kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from k3lab.ops import recompute
from k3lab.ops.card import card
from k3lab.ops.experts import kernels
from k3lab.ops.experts.sorting import Rows, sort_by_expert
from k3lab.ops.experts.tiles import PROGRAMS_PER_MULTIPROCESSOR, Tile, choose_tiles
from k3lab.ops.glu import Caps
from k3lab.ops.microscaling import Format
from k3lab.ops.microscaling.kernels import round_into


class RoutedExperts(torch.autograd.Function):
    """Keeps the input and each row's gate and up. Hidden rows are recomputed, and expert outputs are not needed."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, experts: Tensor, weights: Tensor, gate_proj: Tensor, up_proj: Tensor, down_proj: Tensor,
        caps: Caps, hidden_format: Format | None, grad_enabled: bool,
    ) -> Tensor:  # fmt: skip
        num_experts, hidden_size, width = gate_proj.shape
        ctx.dtypes = gate_proj.dtype, down_proj.dtype
        ctx.caps, ctx.hidden_format = caps or (None, None), hidden_format
        ctx.tiles = tiles = choose_tiles(card(x.device), x.dtype, width, hidden_size)
        x, gate_proj, up_proj, down_proj = (t.to(x.dtype).contiguous() for t in (x, gate_proj, up_proj, down_proj))
        rows = sort_by_expert(experts, weights, num_experts)
        num_rows = len(rows.tokens)

        hidden = x.new_empty(num_rows, hidden_size)
        gate_up = x.new_empty(num_rows, 2, hidden_size) if grad_enabled and any(ctx.needs_input_grad) else None
        kernels.expert_hidden[_persistent_grid(tiles.hidden, hidden)](
            x, gate_proj, up_proj, hidden, gate_up, rows.tokens, rows.weights, rows.owners, rows.used,
            width, hidden_size, *ctx.caps, **tiles.hidden._asdict(),
        )  # fmt: skip
        if hidden_format:
            round_into(hidden, hidden, hidden_format)
        outputs = x.new_empty(num_rows, width)
        kernels.expert_output[_persistent_grid(tiles.output, outputs)](
            hidden, down_proj, outputs, rows.owners, rows.used, width, hidden_size, **tiles.output._asdict()
        )
        recompute.save(ctx, x, gate_proj, up_proj, down_proj, gate_up, *rows)
        return _sum_per_token(outputs, rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, gate_proj, up_proj, down_proj, gate_up, *tables = recompute.load(ctx)
        wants_x, _, wants_weights, wants_gate, wants_up, wants_down, *_ = ctx.needs_input_grad
        rows, tiles, d_out = Rows(*tables), ctx.tiles, d_out.contiguous()
        num_rows, (_, hidden_size, width) = len(rows.tokens), gate_proj.shape
        d_x = d_gate_proj = d_up_proj = d_down_proj = None

        hidden, d_gate_up = x.new_empty(num_rows, 1, hidden_size), torch.empty_like(gate_up)
        shares = rows.weights.new_empty(num_rows, -(-hidden_size // tiles.hidden_backward.BLOCK_N))
        kernels.expert_hidden_backward[_grid(tiles.hidden_backward, num_rows, hidden_size)](
            d_out, down_proj, gate_up, hidden, d_gate_up, shares, rows.tokens, rows.weights, rows.owners,
            width, hidden_size, *ctx.caps, **tiles.hidden_backward._asdict(),
        )  # fmt: skip
        d_weights = shares.sum(1)[rows.slots] if wants_weights else None
        if wants_down:
            if ctx.hidden_format:
                round_into(hidden, hidden, ctx.hidden_format)
            d_down_proj = down_proj.new_empty(down_proj.shape, dtype=ctx.dtypes[1])
            _matrix_gradients(d_down_proj.mT[None], hidden, d_out, rows, tiles.matrix_backward)
        del hidden
        if wants_gate or wants_up:
            d_gate_proj, d_up_proj = both = gate_proj.new_empty((2, *gate_proj.shape), dtype=ctx.dtypes[0])
            _matrix_gradients(both, d_gate_up, x, rows, tiles.matrix_backward)
        if wants_x:
            d_rows = x.new_empty(num_rows, width)
            kernels.expert_input_backward[_persistent_grid(tiles.input_backward, d_rows)](
                d_gate_up, gate_proj, up_proj, d_rows, rows.owners, rows.used,
                width, hidden_size, **tiles.input_backward._asdict(),
            )  # fmt: skip
            d_x = _sum_per_token(d_rows, rows)
        return d_x, None, d_weights, d_gate_proj, d_up_proj, d_down_proj, None, None, None


def _grid(tile: Tile, num_rows: int, num_columns: int) -> tuple[int]:
    return (-(-num_rows // tile.BLOCK_M) * -(-num_columns // tile.BLOCK_N),)


def _persistent_grid(tile: Tile, result: Tensor) -> tuple[int]:
    (most_tiles,) = _grid(tile, *result.shape)
    return (min(most_tiles, PROGRAMS_PER_MULTIPROCESSOR * card(result.device).multiprocessors),)


def _matrix_gradients(out: Tensor, by_row: Tensor, by_token: Tensor, rows: Rows, tile: Tile) -> None:
    branches, num_experts, hidden_size, width = out.shape
    kernels.expert_matrix_backward[(*_grid(tile, hidden_size, width), branches, num_experts)](
        by_row, by_token, out, rows.tokens, rows.bounds, rows.busiest,
        num_experts, branches, width, hidden_size, out.stride(2), out.stride(3), **tile._asdict(),
    )  # fmt: skip


def _sum_per_token(values: Tensor, rows: Rows) -> Tensor:
    (num_tokens, top_k), width = rows.slots.shape, values.shape[1]
    block_n = min(512, 1 << (width - 1).bit_length())
    block_t = 1024 // block_n
    out = values.new_empty(num_tokens, width)
    kernels.sum_token_rows[(-(-num_tokens // block_t), -(-width // block_n))](
        values, rows.slots, out, num_tokens, width, top_k, block_t, block_n
    )
    return out
