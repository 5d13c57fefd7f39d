"""A stable counting sort of the (token, expert) assignments by expert, in Triton.

One kernel counts each block of assignments, a prefix sum orders the counts by expert and then by block, and a second
kernel ranks each assignment within its block. Every expert's rows are padded to whole tiles, so that the matrix
products need no row masks: a padding row reads token 0 with weight 0.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_ROWS = tl.constexpr(128)
BLOCK = tl.constexpr(128)


class Rows(NamedTuple):
    """The assignments in expert order. Sizes are the most that any routing could need, so the host never asks."""

    tokens: Tensor
    """[rows]: the token that each row reads."""
    weights: Tensor
    """[rows]: its router weight."""
    owners: Tensor
    """[rows / TILE_ROWS]: each tile's expert, or -1 past the last tile in use."""
    bounds: Tensor
    """[experts + 1]: where each expert's rows begin."""
    slots: Tensor
    """[tokens, k]: the row of each assignment."""
    used: Tensor
    """[1]: the number of rows in use, padding included."""
    busiest: Tensor
    """[experts]: the experts, by falling load."""


@triton.jit(do_not_specialize=["num_assignments", "num_blocks"])
def count_assignments(
    experts_ptr: tl.tensor, counts_ptr: tl.tensor, num_assignments: tl.tensor, num_blocks: tl.tensor,
    EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr,
) -> None:  # fmt: skip
    assignments, everyone = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, BLOCK_E)
    inside = assignments < num_assignments
    counts = tl.histogram(tl.load(experts_ptr + assignments, inside, 0).to(tl.int32), BLOCK_E, inside)
    tl.store(counts_ptr + everyone * num_blocks + tl.program_id(0), counts, everyone < EXPERTS)


@triton.jit(do_not_specialize=["num_assignments", "num_blocks", "num_tiles"])
def place_assignments(
    experts_ptr: tl.tensor, weights_ptr: tl.tensor, running_ptr: tl.tensor,
    tokens_ptr: tl.tensor, row_weights_ptr: tl.tensor, owners_ptr: tl.tensor, bounds_ptr: tl.tensor,
    slots_ptr: tl.tensor, used_ptr: tl.tensor, busiest_ptr: tl.tensor,
    num_assignments: tl.tensor, num_blocks: tl.tensor, num_tiles: tl.tensor,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, BLOCK_E: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs place a block each. The next pad an expert each, and the last marks the unused tiles."""
    program, everyone, lanes = tl.program_id(0), tl.arange(0, BLOCK_E), tl.arange(0, BLOCK)
    ends = tl.load(running_ptr + (everyone + 1) * num_blocks - 1, everyone < EXPERTS, 0)
    loads = ends - tl.load(running_ptr + everyone * num_blocks - 1, (everyone > 0) & (everyone < EXPERTS), 0)
    padding = -loads & (TILE_ROWS - 1)

    if program < num_blocks:
        assignments = program * BLOCK + lanes
        inside = assignments < num_assignments
        experts = tl.load(experts_ptr + assignments, inside, -1).to(tl.int32)
        from_here_on = tl.sum(((experts[:, None] == experts[None, :]) & (lanes[:, None] >= lanes[None, :])), 0)
        slots = tl.load(running_ptr + experts * num_blocks + program, inside, 0) - from_here_on.to(tl.int32)
        slots += tl.gather(tl.cumsum(padding, 0) - padding, tl.maximum(experts, 0), 0)
        tl.store(slots_ptr + assignments, slots, inside)
        tl.store(tokens_ptr + slots, assignments // TOP_K, inside)
        tl.store(row_weights_ptr + slots, tl.load(weights_ptr + assignments, inside), inside)
    else:
        expert = program - num_blocks
        start = tl.sum(tl.where(everyone < expert, loads + padding, 0))
        load = tl.sum(tl.where(everyone == expert, loads, 0))
        end, ahead = start + load, (loads > load) | ((loads == load) & (everyone < expert))
        tl.store(busiest_ptr + tl.sum(ahead.to(tl.int32)), expert, expert < EXPERTS)
        tl.store(bounds_ptr + expert, start)
        tl.store(used_ptr, start, expert == EXPERTS)
        spare = tl.arange(0, TILE_ROWS)
        tl.store(tokens_ptr + end + spare, 0, spare < (-end & (TILE_ROWS - 1)))
        tl.store(row_weights_ptr + end + spare, 0.0, spare < (-end & (TILE_ROWS - 1)))
        last_tile = tl.where(expert < EXPERTS, tl.cdiv(end, TILE_ROWS), num_tiles)
        for tile in range(start // TILE_ROWS, last_tile, BLOCK):
            tl.store(owners_ptr + tile + lanes, tl.where(expert < EXPERTS, expert, -1), tile + lanes < last_tile)


def sort_by_expert(experts: Tensor, weights: Tensor, num_experts: int) -> Rows:
    experts, count = experts.contiguous(), experts.numel()
    num_blocks, block_e = -(-count // BLOCK.value), max(32, 1 << (num_experts - 1).bit_length())
    num_tiles = min(count, count // TILE_ROWS.value + num_experts)

    def integers(*shape: int) -> Tensor:
        return experts.new_empty(shape, dtype=torch.int32)

    counts = integers(num_experts * num_blocks)
    count_assignments[(num_blocks,)](experts, counts, count, num_blocks, num_experts, block_e)
    rows = Rows(
        tokens=integers(num_tiles * TILE_ROWS.value),
        weights=weights.new_empty(num_tiles * TILE_ROWS.value, dtype=torch.float32),
        owners=integers(num_tiles),
        bounds=integers(num_experts + 1),
        slots=integers(*experts.shape),
        used=integers(1),
        busiest=integers(num_experts),
    )
    place_assignments[(num_blocks + num_experts + 1,)](
        experts, weights.contiguous(), counts.cumsum(0, dtype=torch.int32), *rows, count, num_blocks, num_tiles,
        num_experts, experts.shape[1], block_e,
    )  # fmt: skip
    return rows
