"""Microscaling in plain PyTorch: every 32 values share a power of two, and each is a tiny float times that."""

from typing import NamedTuple

import torch
from torch import Tensor

GROUP_SIZE = 32
SMALLEST_PEAK = 2.0**-100  # A group of zeros needs a scale too, and this keeps every step clear of the subnormals.


class Format(NamedTuple):
    mantissa_bits: int
    min_exponent: int  # Below 2 to this power, values are evenly spaced.
    max_exponent: int
    largest: float


MXFP4 = Format(1, 0, 2, 6.0)  # E2M1
MXFP8 = Format(3, -6, 8, 448.0)  # E4M3


def quantize(x: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """Elements [..., groups, 32] and scales [..., groups, 1] in float32. Ties go to even, and the top saturates."""
    groups = x.detach().float().unflatten(-1, (-1, GROUP_SIZE))
    peaks = groups.abs().amax(-1, keepdim=True).clamp_min(SMALLEST_PEAK)
    scales = _power_of_two_below(peaks) / 2**format.max_exponent
    scaled = groups / scales
    steps = _power_of_two_below(scaled).clamp_min(2.0**format.min_exponent) / 2**format.mantissa_bits
    return ((scaled / steps).round() * steps).clamp(-format.largest, format.largest), scales


def rounded(x: Tensor, format: Format) -> Tensor:
    elements, scales = quantize(x, format)
    return (elements * scales).flatten(-2).to(x.dtype)


def fake_quantize(x: Tensor, format: Format) -> Tensor:
    return rounded(x, format) + (x - x.detach()) if x.requires_grad else rounded(x, format)


def _power_of_two_below(x: Tensor) -> Tensor:
    """2^⌊log₂|x|⌋ exactly: the exponent's bits alone."""
    return (x.view(torch.int32) & 0x7F800000).view(torch.float32)
