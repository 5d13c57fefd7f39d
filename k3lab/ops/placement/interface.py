"""The public planner."""

from torch import Tensor

from k3lab.ops.dispatch import use_triton
from k3lab.ops.placement import reference
from k3lab.ops.placement.reference import Placement


def place_experts(loads: Tensor) -> Placement:
    """Even out `loads` [ranks, experts of a rank], the assignments to each expert, by lending experts to other ranks.

    Every rank ends with the mean load, or within one of it if that is no integer. A rank borrows from one donor at
    most, so it needs no more copies than it has experts of its own. The host never waits for the device.
    """
    if loads.ndim != 2 or loads.numel() == 0 or loads.is_floating_point():
        raise ValueError(f"loads must be integers [ranks, experts of a rank], got {loads.dtype} {list(loads.shape)}")
    if use_triton("place_experts", loads):
        from k3lab.ops.placement import kernels

        return kernels.place_experts(loads)
    return reference.place_experts(loads.long())
