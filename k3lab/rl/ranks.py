"""Dealing work out among the ranks, and bringing their results together."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

import torch.distributed as dist

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1

    def share(self, items: Iterable[T]) -> Iterator[T]:
        return islice(items, self.rank, None, self.count)

    def gather(self, own: T) -> list[T]:
        """Every rank must call this."""
        everyone = [own] * self.count
        if self.count > 1:
            dist.all_gather_object(everyone, own)
        return everyone
