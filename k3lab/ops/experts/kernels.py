"""The experts' grouped matrix products in Triton, over rows sorted by expert and padded to whole tiles.

Results are computed in BLOCK_M × BLOCK_N tiles, numbered so that neighbours share rows and find them in cache. Tokens
are gathered as they are loaded and the activation is applied to each tile, so neither makes a pass of its own. The
router weight scales the hidden row, which is why no expert's output has to be kept.

The inner dimensions are short, so most kernels are persistent: a program takes tile after tile in one flattened loop,
loading the next while it stores the last. `used_ptr` points to the number of rows in use, which the host never learns.
"""

import triton
import triton.language as tl

from k3lab.ops.experts.sorting import TILE_ROWS
from k3lab.ops.glu.kernels import activate

SLICE_ROWS = tl.constexpr(32)


@triton.jit
def _below(index: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """A mask that compiles to nothing when the blocks divide the size."""
    return (index < SIZE) | (SIZE % BLOCK == 0)


@triton.jit
def _block(
    ptr: tl.tensor, row: tl.tensor, column: tl.tensor, STRIDE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Pointers to a block of a matrix. Only the corner's offset needs 64 bits, which saves many registers."""
    within = tl.arange(0, ROWS)[:, None] * STRIDE + tl.arange(0, COLUMNS)[None, :]
    return ptr + tl.cast(row, tl.int64) * STRIDE + column + within


@triton.jit
def _locate(
    tile: tl.tensor, owners_ptr: tl.tensor, SIZE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A tile's expert, first row and first column, and which of its columns lie within the result's SIZE."""
    across: tl.constexpr = (SIZE + BLOCK_N - 1) // BLOCK_N
    row, column = tile // across * BLOCK_M, tile % across * BLOCK_N
    return tl.load(owners_ptr + row // TILE_ROWS), row, column, _below(column + tl.arange(0, BLOCK_N), SIZE, BLOCK_N)


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.dot(left, right, total, input_precision="tf32x3")  # Keeps float32 operands at full precision.


@triton.jit
def expert_hidden(
    x_ptr: tl.tensor, gate_proj_ptr: tl.tensor, up_proj_ptr: tl.tensor, hidden_ptr: tl.tensor, gate_up_ptr: tl.tensor,
    tokens_ptr: tl.tensor, weights_ptr: tl.tensor, owners_ptr: tl.tensor, used_ptr: tl.tensor,
    WIDTH: tl.constexpr, HIDDEN: tl.constexpr, GATE_CAP: tl.constexpr, UP_CAP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """hidden = weight · glu(gate, up), where gate and up are one product of twice the tile's width."""
    num_tiles = tl.load(used_ptr) // BLOCK_M * tl.cdiv(HIDDEN, BLOCK_N)
    for tile in tl.range(tl.program_id(0), num_tiles, tl.num_programs(0), flatten=True):
        expert, row, column, stored = _locate(tile, owners_ptr, HIDDEN, BLOCK_M, BLOCK_N)
        rows, both, inner = row + tl.arange(0, BLOCK_M), tl.arange(0, 2 * BLOCK_N)[None, :], tl.arange(0, BLOCK_K)
        x_ptrs = x_ptr + tl.load(tokens_ptr + rows).to(tl.int64)[:, None] * WIDTH + inner[None, :]
        weights = tl.load(weights_ptr + rows)
        units = column + both % BLOCK_N
        proj_ptrs = tl.where(both < BLOCK_N, gate_proj_ptr, up_proj_ptr)
        proj_ptrs = proj_ptrs + (expert.to(tl.int64) * HIDDEN + units) * WIDTH + inner[:, None]
        total = tl.zeros((BLOCK_M, 2 * BLOCK_N), tl.float32)
        for first in range(0, WIDTH, BLOCK_K):
            inside = _below(first + inner, WIDTH, BLOCK_K)
            x = tl.load(x_ptrs + first, inside[None, :], 0.0)
            total = _dot(x, tl.load(proj_ptrs + first, inside[:, None] & _below(units, HIDDEN, BLOCK_N), 0.0), total)

        gate, up = total.reshape(BLOCK_M, 2, BLOCK_N).permute(0, 2, 1).split()
        if gate_up_ptr is not None:
            tl.store(_block(gate_up_ptr, row, column, 2 * HIDDEN, BLOCK_M, BLOCK_N), gate, stored[None, :])
            tl.store(_block(gate_up_ptr, row, HIDDEN + column, 2 * HIDDEN, BLOCK_M, BLOCK_N), up, stored[None, :])
        hidden = activate(gate, up, GATE_CAP, UP_CAP, x_ptr.dtype.element_ty)[0]
        tl.store(_block(hidden_ptr, row, column, HIDDEN, BLOCK_M, BLOCK_N), hidden * weights[:, None], stored[None, :])


@triton.jit
def expert_output(
    hidden_ptr: tl.tensor, down_proj_ptr: tl.tensor, out_ptr: tl.tensor, owners_ptr: tl.tensor, used_ptr: tl.tensor,
    WIDTH: tl.constexpr, HIDDEN: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    num_tiles = tl.load(used_ptr) // BLOCK_M * tl.cdiv(WIDTH, BLOCK_N)
    for tile in tl.range(tl.program_id(0), num_tiles, tl.num_programs(0), flatten=True):
        expert, row, column, stored = _locate(tile, owners_ptr, WIDTH, BLOCK_M, BLOCK_N)
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for first in range(0, HIDDEN, BLOCK_K):
            inside = _below(first + tl.arange(0, BLOCK_K), HIDDEN, BLOCK_K)[None, :]
            hidden = tl.load(_block(hidden_ptr, row, first, HIDDEN, BLOCK_M, BLOCK_K), inside, 0.0)
            proj_ptrs = _block(down_proj_ptr, expert * WIDTH + column, first, HIDDEN, BLOCK_N, BLOCK_K)
            total = _dot(hidden, tl.load(proj_ptrs, stored[:, None] & inside, 0.0).T, total)
        tl.store(_block(out_ptr, row, column, WIDTH, BLOCK_M, BLOCK_N), total, stored[None, :])


@triton.jit
def expert_hidden_backward(
    d_out_ptr: tl.tensor, down_proj_ptr: tl.tensor, gate_up_ptr: tl.tensor,
    hidden_ptr: tl.tensor, d_gate_up_ptr: tl.tensor, d_weights_ptr: tl.tensor,
    tokens_ptr: tl.tensor, weights_ptr: tl.tensor, owners_ptr: tl.tensor,
    WIDTH: tl.constexpr, HIDDEN: tl.constexpr, GATE_CAP: tl.constexpr, UP_CAP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of gate and up, this tile's share of the router weight's, and the hidden rows once more."""
    expert, row, column, stored = _locate(tl.program_id(0), owners_ptr, HIDDEN, BLOCK_M, BLOCK_N)
    tokens = tl.load(tokens_ptr + row + tl.arange(0, BLOCK_M))
    if expert < 0:
        return
    inner, stored = tl.arange(0, BLOCK_K), stored[None, :]
    d_out_ptrs = d_out_ptr + tokens.to(tl.int64)[:, None] * WIDTH + inner[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(0, WIDTH, BLOCK_K):
        inside = _below(first + inner, WIDTH, BLOCK_K)
        d_out = tl.load(d_out_ptrs + first, inside[None, :], 0.0)
        proj_ptrs = _block(down_proj_ptr, expert * WIDTH + first, column, HIDDEN, BLOCK_K, BLOCK_N)
        total = _dot(d_out, tl.load(proj_ptrs, inside[:, None] & stored, 0.0), total)

    # Registers cannot hold the product beside gate and up. So it waits in cache, where the hidden rows will go, and
    # comes back in slices whose loads are pipelined.
    tl.store(_block(hidden_ptr, row, column, HIDDEN, BLOCK_M, BLOCK_N), total, stored)
    tl.debug_barrier()
    for offset in tl.range(0, BLOCK_M, SLICE_ROWS, num_stages=3):
        hidden_ptrs = _block(hidden_ptr, row + offset, column, HIDDEN, SLICE_ROWS, BLOCK_N)
        gate_ptrs = _block(gate_up_ptr, row + offset, column, 2 * HIDDEN, SLICE_ROWS, BLOCK_N)
        d_gate_ptrs = _block(d_gate_up_ptr, row + offset, column, 2 * HIDDEN, SLICE_ROWS, BLOCK_N)
        rows = row + offset + tl.arange(0, SLICE_ROWS)
        d_hidden = tl.load(hidden_ptrs, stored, 0.0).to(tl.float32)
        gate, up = tl.load(gate_ptrs, stored, 0.0), tl.load(gate_ptrs + HIDDEN, stored, 0.0)
        weights = tl.load(weights_ptr + rows)[:, None]
        hidden, by_gate, by_up = activate(gate, up, GATE_CAP, UP_CAP, gate.dtype)
        tl.store(d_weights_ptr + rows * tl.cdiv(HIDDEN, BLOCK_N) + column // BLOCK_N, tl.sum(d_hidden * hidden, 1))
        tl.store(hidden_ptrs, weights * hidden, stored)
        tl.store(d_gate_ptrs, weights * d_hidden * by_gate, stored)
        tl.store(d_gate_ptrs + HIDDEN, weights * d_hidden * by_up, stored)


@triton.jit
def expert_input_backward(
    d_gate_up_ptr: tl.tensor, gate_proj_ptr: tl.tensor, up_proj_ptr: tl.tensor, d_rows_ptr: tl.tensor,
    owners_ptr: tl.tensor, used_ptr: tl.tensor,
    WIDTH: tl.constexpr, HIDDEN: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    num_tiles = tl.load(used_ptr) // BLOCK_M * tl.cdiv(WIDTH, BLOCK_N)
    for tile in tl.range(tl.program_id(0), num_tiles, tl.num_programs(0), flatten=True):
        expert, row, column, stored = _locate(tile, owners_ptr, WIDTH, BLOCK_M, BLOCK_N)
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(2 * ((HIDDEN + BLOCK_K - 1) // BLOCK_K)):  # Gate and up take turns.
            branch, first = step % 2, step // 2 * BLOCK_K
            inside = _below(first + tl.arange(0, BLOCK_K), HIDDEN, BLOCK_K)
            d_branch_ptrs = _block(d_gate_up_ptr, row, branch * HIDDEN + first, 2 * HIDDEN, BLOCK_M, BLOCK_K)
            proj_ptr = gate_proj_ptr if branch == 0 else up_proj_ptr
            proj_ptrs = _block(proj_ptr, expert * HIDDEN + first, column, WIDTH, BLOCK_K, BLOCK_N)
            proj = tl.load(proj_ptrs, inside[:, None] & stored[None, :], 0.0)
            total = _dot(tl.load(d_branch_ptrs, inside[None, :], 0.0), proj, total)
        tl.store(_block(d_rows_ptr, row, column, WIDTH, BLOCK_M, BLOCK_N), total, stored[None, :])


@triton.jit
def expert_matrix_backward(
    by_row_ptr: tl.tensor, by_token_ptr: tl.tensor, d_proj_ptr: tl.tensor,
    tokens_ptr: tl.tensor, bounds_ptr: tl.tensor, busiest_ptr: tl.tensor,
    EXPERTS: tl.constexpr, BRANCHES: tl.constexpr, WIDTH: tl.constexpr, HIDDEN: tl.constexpr,
    HIDDEN_STRIDE: tl.constexpr, WIDTH_STRIDE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """d_proj[branch, expert] = Σ by_row[row, branch] ⊗ by_token[token of row], over all the expert's rows in order."""
    across: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    units = tl.program_id(0) // across * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(0) % across * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    branch = tl.program_id(1)
    expert = tl.load(busiest_ptr + tl.program_id(2))  # A busy one that came last would leave the card waiting.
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
