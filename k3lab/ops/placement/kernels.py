"""The planner as one launch, where the reference makes some 25 for each rank.

Program `r` finds rank r's donor, then replays that donor's choices and keeps those that fall to r.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3lab.ops.placement.reference import Placement


@triton.jit
def place_kernel(
    loads_ptr: tl.tensor, totals_ptr: tl.tensor, donors_ptr: tl.tensor, taken_ptr: tl.tensor,
    RANKS: tl.constexpr, EXPERTS: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_E: tl.constexpr,
) -> None:  # fmt: skip
    rank, ranks, experts = tl.program_id(0), tl.arange(0, BLOCK_R), tl.arange(0, BLOCK_E)
    totals = tl.load(totals_ptr + ranks, ranks < RANKS, 0).to(tl.int32)
    surplus = tl.where(ranks < RANKS, totals - (tl.sum(totals) + ranks) // RANKS, 0)

    donors, quotas = ranks, tl.zeros_like(surplus)  # By receiver.
    for _ in range(RANKS - 1):
        fullest, emptiest, shortfall = tl.argmax(surplus, 0), tl.argmin(surplus, 0), -tl.min(surplus)
        filled = (ranks == emptiest) & (shortfall > 0)
        donors, quotas = tl.where(filled, fullest, donors), tl.where(filled, shortfall, quotas)
        surplus = tl.where(filled, 0, tl.where(ranks == fullest, surplus - shortfall, surplus))

    donor = tl.sum(tl.where(ranks == rank, donors, 0))
    quotas = tl.where(donors == donor, quotas, 0)
    remaining = tl.load(loads_ptr + donor * EXPERTS + experts, experts < EXPERTS, 0).to(tl.int32)
    taken = tl.zeros_like(remaining)
    for _ in range(RANKS + EXPERTS - 2):
        receiver, amount = tl.argmax(quotas, 0), tl.minimum(tl.max(quotas), tl.max(remaining))
        moved = tl.where(experts == tl.argmax(remaining, 0), amount, 0)
        quotas -= tl.where(ranks == receiver, amount, 0)
        remaining -= moved
        taken += tl.where(receiver == rank, moved, 0)
    tl.store(donors_ptr + rank, donor)
    tl.store(taken_ptr + rank * EXPERTS + experts, taken, experts < EXPERTS)


def place_experts(loads: Tensor) -> Placement:
    ranks, experts = loads.shape
    placement = Placement(loads.new_empty(ranks, dtype=torch.int64), loads.new_empty(loads.shape, dtype=torch.int64))
    blocks = (max(32, triton.next_power_of_2(count)) for count in loads.shape)
    place_kernel[(ranks,)](loads.contiguous(), loads.sum(1), *placement, ranks, experts, *blocks, num_warps=1)
    return placement
