"""Tile shapes of the Attention Residuals kernels, by width."""

from functools import cache
from typing import NamedTuple

MAX_WIDTH = 8192
SITES_PER_PASS = 4


class Tiling(NamedTuple):
    finish_block: dict[str, int]
    mix_blocks: dict[str, int]
    merge_partial: dict[str, int]
    site_backward: dict[str, int]
    block_backward: dict[str, int]
    residents: int  # programs of site_backward on each multiprocessor


@cache
def tiling(width: int) -> Tiling:
    columns = max(16, 1 << (width - 1).bit_length())
    # A warp covers 256 channels with one 16-byte load per thread.
    warps = min(max(1, columns // 512), 16)
    row = {"WIDTH": width, "COLUMNS": columns, "num_warps": warps, "VECTOR": 8}
    stages = 3 if columns <= 2048 else 1
    return Tiling(
        finish_block={"WIDTH": width, "ROWS": 64, "COLUMNS": min(columns, 64), "SITES": 32, "num_stages": 3},
        mix_blocks=row | {"SITES": SITES_PER_PASS, "STAGES": stages},
        merge_partial=row,
        site_backward=row | {"STAGES": stages},
        block_backward=row | {"STAGES": stages},
        residents=16 // warps,
    )
