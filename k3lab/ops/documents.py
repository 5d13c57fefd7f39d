"""Where the documents of a packed token stream begin and end."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

Table = TypeVar("Table")


class Documents:
    """Boundaries in a flat stream of tokens: document `i` is `offsets[i]:offsets[i + 1]`, and none is empty.

    The offsets stay on the host, so that planning work from them never waits for the device. Every layer of a
    forward pass shares one instance, and with it the tables derived from the offsets.

    With `fixed_shapes`, the kernels' tables and launches depend on the number of tokens alone, so a CUDA graph
    captured with one set of boundaries runs with any other after `refill`.
    """

    def __init__(self, offsets: Tensor, device: torch.device, fixed_shapes: bool = False) -> None:
        self.fixed_shapes = fixed_shapes
        self.offsets = offsets.to("cpu", torch.int64)
        self.device = device
        self.lengths = self.offsets.diff()
        if len(self.lengths) == 0 or self.offsets[0] != 0 or (self.lengths <= 0).any():
            raise ValueError(f"document offsets must start at 0 and rise, got {self.offsets.tolist()}")
        self.num_tokens = int(self.offsets[-1])
        self._tables: dict[tuple[Any, ...], Any] = {}

    @classmethod
    def from_lengths(cls, lengths: Sequence[int], device: torch.device | str = "cpu") -> Self:
        return cls(F.pad(torch.tensor(lengths, device="cpu").cumsum(0), (1, 0)), torch.device(device))

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def positions(self) -> Tensor:
        """[tokens] int32 on the device: each token's index within its document."""
        starts = self.offsets[:-1].repeat_interleave(self.lengths)
        return self.to_device((torch.arange(self.num_tokens, device="cpu") - starts).int())

    def to_device(self, table: Tensor) -> Tensor:
        """Send a table made on the host without waiting for the device."""
        if self.device.type == "cuda":
            return table.pin_memory().to(self.device, non_blocking=True)
        return table.to(self.device)

    def table(self, build: Callable[..., Table], *args: Any) -> Table:
        """`build(self, *args)`, computed once for all the layers that ask."""
        key = (build, *args)
        if key not in self._tables:
            self._tables[key] = build(self, *args)
        return self._tables[key]

    def refill(self, offsets: Tensor) -> None:
        """Take new boundaries, and rewrite in place every table on the device."""
        fresh = Documents(offsets, self.device, self.fixed_shapes)
        tables = [(old, fresh.table(*key)) for key, old in self._tables.items()]
        for old, new in [(self.positions, fresh.positions), *tables]:
            for old_part, new_part in zip(tree_leaves(old), tree_leaves(new), strict=True):
                if isinstance(old_part, Tensor):
                    old_part.copy_(new_part)
                elif isinstance(old_part, np.ndarray):
                    old_part[...] = new_part
                elif old_part != new_part:
                    raise ValueError(f"a table's {old_part} became {new_part}, so it cannot be refilled")
        self.offsets, self.lengths = fresh.offsets, fresh.lengths
