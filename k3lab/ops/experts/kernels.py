"""The experts' grouped matrix products in Triton, over rows sorted by expert and padded to whole tiles.

A program computes one BLOCK_M × BLOCK_N tile of a result. Programs that share rows are neighbours, so the rows come
from cache. Tokens are gathered as they are loaded and the activation is applied to the accumulator, so neither makes
a pass of its own. The router weight scales the hidden row, which is why no expert's output has to be kept.
"""

import triton
import triton.language as tl

from k3lab.ops.experts.sorting import TILE_ROWS
from k3lab.ops.glu.kernels import activate


@triton.jit
def _below(index: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """A mask that compiles to nothing when the blocks divide the size."""
    return (index < SIZE) | (SIZE % BLOCK == 0)


@triton.jit
def _row_tile(
    owners_ptr: tl.tensor, SIZE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's expert, its rows, and which block of the result's SIZE columns it has."""
    across: tl.constexpr = (SIZE + BLOCK_N - 1) // BLOCK_N
    first_row = (tl.program_id(0) // across).to(tl.int64) * BLOCK_M
    expert = tl.load(owners_ptr + first_row // TILE_ROWS).to(tl.int64)
    return expert, first_row + tl.arange(0, BLOCK_M)[:, None], tl.program_id(0) % across


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.dot(left, right, total, input_precision="tf32x3")  # Keeps float32 operands at full precision.


@triton.jit
def expert_hidden(
    x_ptr: tl.tensor, gate_proj_ptr: tl.tensor, up_proj_ptr: tl.tensor, hidden_ptr: tl.tensor, gate_up_ptr: tl.tensor,
    tokens_ptr: tl.tensor, weights_ptr: tl.tensor, owners_ptr: tl.tensor,
    WIDTH: tl.constexpr, HIDDEN: tl.constexpr, GATE_CAP: tl.constexpr, UP_CAP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """hidden = weight · glu(gate, up), where gate and up are one product of twice the tile's width."""
    expert, rows, block = _row_tile(owners_ptr, HIDDEN, BLOCK_M, BLOCK_N)
    tokens, weights = tl.load(tokens_ptr + rows).to(tl.int64), tl.load(weights_ptr + rows)
    if expert < 0:
        return
    both = tl.arange(0, 2 * BLOCK_N)[None, :]
    units = block * BLOCK_N + both % BLOCK_N
    proj_ptr = tl.where(both < BLOCK_N, gate_proj_ptr, up_proj_ptr) + (expert * HIDDEN + units) * WIDTH
    total = tl.zeros((BLOCK_M, 2 * BLOCK_N), tl.float32)
    for first in range(0, WIDTH, BLOCK_K):
        inner = first + tl.arange(0, BLOCK_K)
        inside = _below(inner, WIDTH, BLOCK_K)
        x = tl.load(x_ptr + tokens * WIDTH + inner[None, :], inside[None, :], 0.0)
        proj = tl.load(proj_ptr + inner[:, None], inside[:, None] & _below(units, HIDDEN, BLOCK_N), 0.0)
        total = _dot(x, proj, total)

    gate, up = total.reshape(BLOCK_M, 2, BLOCK_N).permute(0, 2, 1).split()
    columns = block * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    stored = _below(columns, HIDDEN, BLOCK_N)
    if gate_up_ptr is not None:
        tl.store(gate_up_ptr + rows * 2 * HIDDEN + columns, gate, stored)
        tl.store(gate_up_ptr + rows * 2 * HIDDEN + HIDDEN + columns, up, stored)
    hidden, _, _ = activate(gate, up, GATE_CAP, UP_CAP, x_ptr.dtype.element_ty)
    tl.store(hidden_ptr + rows * HIDDEN + columns, weights * hidden, stored)


@triton.jit
def expert_output(
    hidden_ptr: tl.tensor, down_proj_ptr: tl.tensor, out_ptr: tl.tensor, owners_ptr: tl.tensor,
    WIDTH: tl.constexpr, HIDDEN: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    expert, rows, block = _row_tile(owners_ptr, WIDTH, BLOCK_M, BLOCK_N)
    if expert < 0:
        return
    columns = block * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    stored = _below(columns, WIDTH, BLOCK_N)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(0, HIDDEN, BLOCK_K):
        inner = first + tl.arange(0, BLOCK_K)
        inside = _below(inner, HIDDEN, BLOCK_K)
        hidden = tl.load(hidden_ptr + rows * HIDDEN + inner[None, :], inside[None, :], 0.0)
        proj_ptr = down_proj_ptr + (expert * WIDTH + columns) * HIDDEN + inner[:, None]
        total = _dot(hidden, tl.load(proj_ptr, inside[:, None] & stored, 0.0), total)
    tl.store(out_ptr + rows * WIDTH + columns, total, stored)


@triton.jit
def expert_hidden_backward(
    d_out_ptr: tl.tensor, down_proj_ptr: tl.tensor, gate_up_ptr: tl.tensor,
    hidden_ptr: tl.tensor, d_gate_up_ptr: tl.tensor, d_weights_ptr: tl.tensor,
    tokens_ptr: tl.tensor, weights_ptr: tl.tensor, owners_ptr: tl.tensor,
    WIDTH: tl.constexpr, HIDDEN: tl.constexpr, GATE_CAP: tl.constexpr, UP_CAP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of gate and up, this block's share of the router weight's, and the hidden rows once more."""
    expert, rows, block = _row_tile(owners_ptr, HIDDEN, BLOCK_M, BLOCK_N)
    tokens, weights = tl.load(tokens_ptr + rows).to(tl.int64), tl.load(weights_ptr + rows)
    if expert < 0:
        return
    columns = block * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    stored = _below(columns, HIDDEN, BLOCK_N)
    d_hidden = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(0, WIDTH, BLOCK_K):
        inner = first + tl.arange(0, BLOCK_K)
        inside = _below(inner, WIDTH, BLOCK_K)
        d_out = tl.load(d_out_ptr + tokens * WIDTH + inner[None, :], inside[None, :], 0.0)
        proj_ptr = down_proj_ptr + (expert * WIDTH + inner[:, None]) * HIDDEN + columns
        d_hidden = _dot(d_out, tl.load(proj_ptr, inside[:, None] & stored, 0.0), d_hidden)

    gate = tl.load(gate_up_ptr + rows * 2 * HIDDEN + columns, stored, 0.0)
    up = tl.load(gate_up_ptr + rows * 2 * HIDDEN + HIDDEN + columns, stored, 0.0)
    hidden, by_gate, by_up = activate(gate, up, GATE_CAP, UP_CAP, gate.dtype)
    tl.store(hidden_ptr + rows * HIDDEN + columns, weights * hidden, stored)
    tl.store(d_gate_up_ptr + rows * 2 * HIDDEN + columns, weights * d_hidden * by_gate, stored)
    tl.store(d_gate_up_ptr + rows * 2 * HIDDEN + HIDDEN + columns, weights * d_hidden * by_up, stored)
    tl.store(d_weights_ptr + rows * tl.cdiv(HIDDEN, BLOCK_N) + block, tl.sum(d_hidden * hidden, 1, keep_dims=True))


@triton.jit
def expert_input_backward(
    d_gate_up_ptr: tl.tensor, gate_proj_ptr: tl.tensor, up_proj_ptr: tl.tensor, d_rows_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    WIDTH: tl.constexpr, HIDDEN: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    expert, rows, block = _row_tile(owners_ptr, WIDTH, BLOCK_M, BLOCK_N)
    if expert < 0:
        return
    columns = block * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    stored = _below(columns, WIDTH, BLOCK_N)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(2 * tl.cdiv(HIDDEN, BLOCK_K)):  # Gate and up take turns.
        branch, inner = step % 2, step // 2 * BLOCK_K + tl.arange(0, BLOCK_K)
        inside = _below(inner, HIDDEN, BLOCK_K)
        d_branch = tl.load(d_gate_up_ptr + (rows * 2 + branch) * HIDDEN + inner[None, :], inside[None, :], 0.0)
        proj_ptr = tl.where(branch == 0, gate_proj_ptr, up_proj_ptr) + (expert * HIDDEN + inner[:, None]) * WIDTH
        total = _dot(d_branch, tl.load(proj_ptr + columns, inside[:, None] & stored, 0.0), total)
    tl.store(d_rows_ptr + rows * WIDTH + columns, total, stored)


@triton.jit
def expert_matrix_backward(
    by_row_ptr: tl.tensor, by_token_ptr: tl.tensor, d_proj_ptr: tl.tensor, tokens_ptr: tl.tensor, bounds_ptr: tl.tensor,
    EXPERTS: tl.constexpr, BRANCHES: tl.constexpr, WIDTH: tl.constexpr, HIDDEN: tl.constexpr,
    HIDDEN_STRIDE: tl.constexpr, WIDTH_STRIDE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """d_proj[branch, expert] = Σ by_row[row, branch] ⊗ by_token[token of row], over all the expert's rows in order."""
    across: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    units = tl.program_id(0) // across * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(0) % across * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    branch, expert = tl.program_id(1), tl.program_id(2)
    real_units, real_columns = _below(units, HIDDEN, BLOCK_M), _below(columns, WIDTH, BLOCK_N)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(tl.load(bounds_ptr + expert) // BLOCK_K, tl.load(bounds_ptr + expert + 1) // BLOCK_K):
        rows = step * BLOCK_K + tl.arange(0, BLOCK_K)
        tokens = tl.load(tokens_ptr + rows).to(tl.int64)
        by_row_ptrs = by_row_ptr + (rows.to(tl.int64)[None, :] * BRANCHES + branch) * HIDDEN + units
        by_token = tl.load(by_token_ptr + tokens[:, None] * WIDTH + columns, real_columns, 0.0)
        total = _dot(tl.load(by_row_ptrs, real_units, 0.0), by_token, total)
    d_proj_ptr += (branch * EXPERTS + expert).to(tl.int64) * HIDDEN * WIDTH
    tl.store(d_proj_ptr + units * HIDDEN_STRIDE + columns * WIDTH_STRIDE, total, real_units & real_columns)


@triton.jit(do_not_specialize=["num_tokens"])
def sum_token_rows(
    rows_ptr: tl.tensor, slots_ptr: tl.tensor, out_ptr: tl.tensor, num_tokens: tl.tensor,
    WIDTH: tl.constexpr, TOP_K: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Each token's rows, added in a fixed order in float32."""
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    inside = (tokens < num_tokens) & _below(columns, WIDTH, BLOCK_N)
    total = tl.zeros((BLOCK_T, BLOCK_N), tl.float32)
    for place in tl.static_range(TOP_K):
        slots = tl.load(slots_ptr + tokens * TOP_K + place, tokens < num_tokens, 0).to(tl.int64)
        total += tl.load(rows_ptr + slots * WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(out_ptr + tokens * WIDTH + columns, total, inside)
