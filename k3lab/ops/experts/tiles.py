"""The tiles of each expert kernel, by card, dtype and shape."""

from functools import cache
from typing import NamedTuple

import torch

from k3lab.ops.card import Card
from k3lab.ops.experts.sorting import TILE_ROWS

PROGRAMS_PER_MULTIPROCESSOR = 2
"""So that one can multiply while the other applies the activation and stores."""


class Tile(NamedTuple):
    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    num_warps: int
    num_stages: int

    def within(self, rows: int, columns: int, inner: int) -> "Tile":
        """The tile cut down to a product that is smaller than it."""
        sizes = zip(self[:3], (rows, columns, inner), strict=True)
        m, n, k = (min(block, max(16, 1 << (size - 1).bit_length())) for block, size in sizes)
        return Tile(m, n, k, self.num_warps if m * n >= 128 * 64 else 4, self.num_stages)


class Tiles(NamedTuple):
    hidden: Tile
    output: Tile
    hidden_backward: Tile
    input_backward: Tile
    matrix_backward: Tile


# Loading the token indices takes half of the matrix gradients' stages.
HOPPER = Tiles(
    hidden=Tile(128, 64, 64, 4, 3),
    output=Tile(128, 128, 64, 4, 3),
    hidden_backward=Tile(128, 128, 64, 4, 3),
    input_backward=Tile(128, 128, 64, 4, 3),
    matrix_backward=Tile(128, 256, 64, 8, 7),
)
# These fit the 99 KiB of shared memory that the smallest supported cards have.
PORTABLE = Tiles(
    hidden=Tile(128, 64, 32, 4, 4),
    output=Tile(128, 128, 32, 4, 4),
    hidden_backward=Tile(128, 128, 32, 4, 4),
    input_backward=Tile(128, 128, 32, 4, 4),
    matrix_backward=Tile(128, 128, 32, 4, 5),
)
FLOAT32 = Tiles(Tile(64, 32, 32, 4, 2), *[Tile(64, 64, 32, 4, 2)] * 4)


@cache
def choose_tiles(card: Card, dtype: torch.dtype, width: int, hidden: int) -> Tiles:
    tiles = FLOAT32 if dtype == torch.float32 else HOPPER if card.capability == 90 else PORTABLE
    rows = TILE_ROWS.value
    return Tiles(
        tiles.hidden.within(rows, hidden, width),
        tiles.output.within(rows, width, hidden),
        tiles.hidden_backward.within(rows, hidden, width),
        tiles.input_backward.within(rows, width, hidden),
        tiles.matrix_backward.within(hidden, width, rows),
    )
