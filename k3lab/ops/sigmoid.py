"""A sigmoid for kernels whose time goes on arithmetic."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Accurate to a few float32 ulps in half of `tl.sigmoid`'s instructions: its exp and division guard subnormals."""
    root = tl.rsqrt(1 + tl.exp2(x * -LOG2_E))
    return root * root
