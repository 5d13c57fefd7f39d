"""The planner in plain PyTorch. Its loops have fixed lengths, and a turn with nothing left to move changes nothing."""

from typing import NamedTuple, Self

import torch
from torch import Tensor


class Placement(NamedTuple):
    donors: Tensor
    """[ranks] int64: whose experts each rank borrows; itself if it borrows none."""
    taken: Tensor
    """[ranks, experts of a rank] int64: how many assignments it takes of each of its donor's experts."""

    @classmethod
    def at_home(cls, loads: Tensor) -> Self:
        """The baseline, in which nothing is lent."""
        return cls(torch.arange(len(loads), device=loads.device), torch.zeros_like(loads))

    def allocation(self, loads: Tensor) -> Tensor:
        """[ranks, experts]: how many of each expert's assignments each rank computes."""
        ranks = torch.arange(len(loads), device=loads.device)
        borrowed = (self.donors[:, None] == ranks)[..., None] * self.taken[:, None]
        kept = (ranks[:, None] == ranks)[..., None] * (loads - borrowed.sum(0))
        return (borrowed + kept).flatten(1)


def place_experts(loads: Tensor) -> Placement:
    num_ranks, num_experts = loads.shape
    ranks, experts = (torch.arange(count, device=loads.device) for count in loads.shape)
    surplus = loads.sum(1) - (loads.sum() + ranks) // num_ranks

    # The fullest rank fills the emptiest completely, even if that leaves it short itself.
    quotas = loads.new_zeros(num_ranks, num_ranks)  # [donor, receiver]
    for _ in range(num_ranks - 1):
        donor, receiver, amount = ranks == surplus.argmax(), ranks == surplus.argmin(), -surplus.amin()
        quotas += amount * (donor[:, None] & receiver)
        surplus += amount * receiver - amount * donor
    donors = torch.where(quotas.any(0), quotas.argmax(0), ranks)

    # All donors at once pair their largest quota with their busiest expert. Each turn uses up one or the other.
    remaining, taken = loads.clone(), torch.zeros_like(loads)
    for _ in range(num_ranks + num_experts - 2):
        receiver, amount = quotas.argmax(1), quotas.amax(1).minimum(remaining.amax(1))
        moved = amount[:, None] * (experts == remaining.argmax(1, keepdim=True))
        quotas -= amount[:, None] * (ranks == receiver[:, None])
        remaining -= moved
        taken.index_add_(0, receiver, moved)
    return Placement(donors, taken)
