"""Lets kernels read column slices of a merged projection where they lie."""

from torch import Tensor


def with_dense_rows(x: Tensor) -> Tensor:
    """`x` with each token's values adjacent in memory. Tokens may be any distance apart."""
    return x if x[0].is_contiguous() else x.contiguous()
