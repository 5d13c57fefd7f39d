"""The gated activation of every feed-forward: SiTU-GLU, or SwiGLU."""

from k3lab.ops.glu.interface import glu
from k3lab.ops.glu.reference import Caps

__all__ = ["Caps", "glu"]
