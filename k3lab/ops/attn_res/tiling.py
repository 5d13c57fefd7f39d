"""Tile shapes of the Attention Residuals kernels, by width."""

from functools import cache
from typing import NamedTuple

from torch import Tensor

MAX_WIDTH = 8192
SITES_PER_PASS = 4


class Tiling(NamedTuple):
    finish_block: dict[str, int]
    mix_blocks: dict[str, int]
    merge_partial: dict[str, int]
    site_backward: dict[str, int]
    block_backward: dict[str, int]
    residents: int  # programs of site_backward on each multiprocessor


def tiling(x: Tensor) -> Tiling:
    return _tiling(x.shape[-1], x.element_size())


@cache
def _tiling(width: int, element_size: int) -> Tiling:
    columns = max(16, 1 << (width - 1).bit_length())

    def row(channels_per_thread: int) -> dict[str, int]:
        return {"WIDTH": width, "COLUMNS": columns, "num_warps": min(max(1, columns // (32 * channels_per_thread)), 16)}

    # Loads run ahead through shared memory where the smallest card has room for them.
    pipelined = {"STAGES": 3 if columns <= 2048 else 1}
    scored = {"ROWS": 64, "COLUMNS": min(columns, 64), "SITES": 32, "num_stages": 8 // element_size}
    return Tiling(
        finish_block={"WIDTH": width} | scored,
        mix_blocks=row(16) | pipelined | {"SITES": SITES_PER_PASS},
        merge_partial=row(16),
        site_backward=row(8) | pipelined,
        block_backward=row(16) | pipelined,
        residents=16 // row(8)["num_warps"],
    )
