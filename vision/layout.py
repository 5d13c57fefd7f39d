"""Where each packed patch lies. Worked out on the host, so the device never waits and never loops over images."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F


@dataclass(frozen=True)
class PatchLayout:
    """Items (images or clips) packed one after another, each ordered by frame, row and column."""

    grids: np.ndarray  # [items, 3]: frames, rows, columns
    lengths: np.ndarray  # [items]: patches
    # The rest are [patches]: a patch's place, then the grid of its item.
    item: np.ndarray
    frame: np.ndarray
    row: np.ndarray
    column: np.ndarray
    frames: np.ndarray
    rows: np.ndarray
    columns: np.ndarray

    @classmethod
    def of(cls, grids: np.ndarray) -> "PatchLayout":
        lengths = grids.prod(1)
        item = np.repeat(np.arange(len(grids)), lengths)
        frames, rows, columns = np.repeat(grids.T, lengths, axis=1)
        frame, in_frame = np.divmod(np.arange(len(item)) - starts(lengths)[item], rows * columns)
        row, column = np.divmod(in_frame, columns)
        return cls(grids, lengths, item, frame, row, column, frames, rows, columns)


def starts(lengths: np.ndarray) -> np.ndarray:
    return lengths.cumsum() - lengths


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy to `device`; to a GPU, without waiting for the work already queued there."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def resample(maps: torch.Tensor, layout: PatchLayout, map_of_patch: np.ndarray | int = 0) -> torch.Tensor:
    """Resize `maps` [maps, height, width, channels] to every item's grid at once, giving [patches, channels].

    This is bilinear `F.interpolate` without aligned corners, written as a weighted sum of four entries per patch.
    """
    _, height, width, channels = maps.shape
    top, bottom, down = _neighbours(layout.row, layout.rows, height)
    left, right, across = _neighbours(layout.column, layout.columns, width)
    entries = np.stack([(map_of_patch * height + y) * width + x for y in (top, bottom) for x in (left, right)], 1)
    weights = np.stack([y * x for y in (1 - down, down) for x in (1 - across, across)], 1).astype(np.float32)
    table = maps.reshape(-1, channels).to(torch.promote_types(maps.dtype, torch.float32))
    shares = upload(weights, maps.device).to(table.dtype)
    return F.embedding_bag(upload(entries, maps.device), table, per_sample_weights=shares, mode="sum")


def _neighbours(index: np.ndarray, count: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The two of `size` cells around the centre of cell `index` out of `count`, and the second one's weight."""
    centre = ((index + 0.5) * size / count - 0.5).clip(0, size - 1)
    before = centre.astype(np.int64)
    return before, np.minimum(before + 1, size - 1), centre - before


def merge(x: torch.Tensor, layout: PatchLayout, kernel: tuple[int, int], order: np.ndarray | slice) -> torch.Tensor:
    """Average over frames and gather neighbourhoods: [tokens, patches per token, channels].

    `x` holds the layout's patches in `order`.
    """
    height, width = kernel
    areas = layout.grids[:, 1] * layout.grids[:, 2]
    token = layout.row // height * (layout.columns // width) + layout.column // width
    slot = starts(areas)[layout.item] + (token * height + layout.row % height) * width + layout.column % width
    if layout.grids[:, 0].max() > 1:
        x = x / upload(layout.frames[order, None], x.device)
    merged = x.new_zeros(int(areas.sum()), x.shape[1]).index_add_(0, upload(slot[order], x.device), x)
    return merged.view(-1, height * width, x.shape[1])
