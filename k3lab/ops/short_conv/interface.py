"""The public short convolution: checks its arguments and picks an implementation."""

from torch import Tensor

from k3lab.ops.dispatch import use_triton
from k3lab.ops.documents import Documents
from k3lab.ops.short_conv import reference

MAX_TAPS = 4


def short_conv(x: Tensor, weight: Tensor, documents: Documents) -> Tensor:
    """SiLU of a causal depthwise convolution that sees zeros before each document's start.

    `x` is [tokens, channels] and `weight` [channels, 1, taps]; the last tap meets the current token.
    """
    if weight.ndim != 3 or weight.shape[1] != 1 or x.shape != (documents.num_tokens, len(weight)):
        raise ValueError(
            f"short_conv expects x [{documents.num_tokens}, channels] and weight [channels, 1, taps], "
            f"got {tuple(x.shape)} and {tuple(weight.shape)}"
        )
    too_long = f"the kernels take at most {MAX_TAPS} taps" if weight.size(2) > MAX_TAPS else None
    if use_triton("short_conv", x, too_long):
        from k3lab.ops.short_conv import kernels

        return kernels.short_conv(x, weight, documents)
    return reference.short_conv(x, weight, documents)
