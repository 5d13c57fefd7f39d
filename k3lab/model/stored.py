"""Tensors that stay on the disk until some of their rows are asked for, so that no reader needs a whole model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class StoredTensor:
    """It has a tensor's `shape`, `len` and slices of rows. `read(start, stop)` is never asked for no rows."""

    shape: torch.Size
    read: Callable[[int, int], Tensor]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Tensor:
        start, stop, _ = rows.indices(len(self))
        return self.read(start, stop) if start < stop else torch.empty(0, *self.shape[1:])


Weights = Mapping[str, Tensor | StoredTensor]


def whole(tensor: Tensor | StoredTensor) -> Tensor:
    return tensor[:] if isinstance(tensor, StoredTensor) else tensor
