"""RMSNorm with float32 statistics."""

from k3lab.ops.rms_norm.interface import rms_norm

__all__ = ["rms_norm"]
