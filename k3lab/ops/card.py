"""What kernels need to know of a GPU to choose their tiles."""

from functools import cache
from typing import NamedTuple

import torch


class Card(NamedTuple):
    capability: int
    """90 for sm_90."""
    shared_memory: int
    """Bytes that one program may use."""
    multiprocessors: int


STAND_IN = Card(90, 227 * 1024, 132)
"""Answers for tensors that are on no GPU, as in Triton's interpreter."""


@cache
def card(device: torch.device) -> Card:
    if device.type != "cuda":
        return STAND_IN
    gpu = torch.cuda.get_device_properties(device)
    shared_memory = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]  # Missing from torch's stubs.
    return Card(10 * gpu.major + gpu.minor, shared_memory, gpu.multi_processor_count)
