"""Rounding to the microscaling formats MXFP4 and MXFP8, for quantisation-aware training."""

from k3lab.ops.microscaling.interface import fake_quantize
from k3lab.ops.microscaling.reference import GROUP_SIZE, MXFP4, MXFP8, Format

__all__ = ["GROUP_SIZE", "MXFP4", "MXFP8", "Format", "fake_quantize"]
