"""Several linear layers applied to one input."""

from torch import Tensor, nn


def project(x: Tensor, *layers: nn.Module) -> tuple[Tensor, ...]:
    """`layer(x)` for each layer."""
    return tuple(layer(x) for layer in layers)
