"""KDA's output norm and gate."""

from k3lab.ops.gated_norm.interface import gated_rms_norm

__all__ = ["gated_rms_norm"]
