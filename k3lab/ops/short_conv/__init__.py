"""The short causal convolution in front of KDA."""

from k3lab.ops.short_conv.interface import short_conv

__all__ = ["short_conv"]
