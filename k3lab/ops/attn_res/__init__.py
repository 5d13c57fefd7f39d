"""Attention Residuals: each sublayer reads a softmax mixture of earlier results."""

from k3lab.ops.attn_res.interface import depth_stream
from k3lab.ops.attn_res.reference import DepthStream

__all__ = ["DepthStream", "depth_stream"]
