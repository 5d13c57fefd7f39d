"""The modes that a model's modules are called in while generating, whatever a trainer has set around them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def evaluating(module: nn.Module, dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """Eval mode, with autocast to a 16-bit `dtype` and none for a wider one."""
    training = [part for part in module.modules() if part.training]
    narrow = dtype.itemsize == 2
    for part in training:
        part.training = False
    try:
        with torch.autocast(device.type, dtype if narrow else None, enabled=narrow, cache_enabled=False):
            yield
    finally:
        for part in training:
            part.training = True


@contextmanager
def inferring(device: torch.device) -> Iterator[None]:
    """No gradients and no autocast. Triton launches on the current GPU, so that becomes `device`."""
    current = torch.cuda.device(device.index if device.type == "cuda" else -1)
    with torch.inference_mode(), torch.autocast(device.type, enabled=False), current:
        yield
