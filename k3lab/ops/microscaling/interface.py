"""The public rounding."""

from torch import Tensor

from k3lab.ops.dispatch import use_triton
from k3lab.ops.microscaling import reference
from k3lab.ops.microscaling.reference import GROUP_SIZE, Format


def fake_quantize(x: Tensor, format: Format) -> Tensor:
    """The values that `format` would store, grouped along the last dimension. Gradients pass straight through."""
    if x.shape[-1] % GROUP_SIZE:
        raise ValueError(f"the last dimension must be a multiple of {GROUP_SIZE}, got {list(x.shape)}")
    if use_triton("fake_quantize", x):
        from k3lab.ops.microscaling.kernels import FakeQuantize

        return FakeQuantize.apply(x, format)
    return reference.fake_quantize(x, format)
