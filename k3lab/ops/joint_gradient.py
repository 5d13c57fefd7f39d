"""The gradients of several tensors side by side in one matrix, so that one product can read them all.

The autograd function that made the tensors keeps a `JointGradient`. One that reads such a tensor calls
`gradient_place(x)` in its forward pass, and in backward writes the gradient where that says. A gradient that arrives
anywhere else is copied in, so to everything else these are ordinary tensors.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

ROW_ALIGNMENT = 64  # Elements. Kernels and cuBLAS need aligned rows for their widest loads.


class JointGradient:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        first = tensors[0]
        self._rows, self._widths = first.shape[:-1].numel(), [tensor.shape[-1] for tensor in tensors]
        self._empty = partial(torch.empty, dtype=first.dtype, device=first.device)
        self._matrix: Tensor | None = None
        self._given: set[int] = set()
        for index, tensor in enumerate(tensors):
            vars(tensor)["gradient_place"] = partial(self._columns, index)

    def collect(self, gradients: Sequence[Tensor | None]) -> Tensor:
        """[rows, Σ widths], with zeros for a missing gradient. The caller may overwrite it."""
        matrix, self._matrix = self._allocated(), None
        for columns, gradient in zip(matrix.split(self._widths, 1), gradients, strict=True):
            if gradient is None:
                columns.zero_()
            elif not (place := columns.view(gradient.shape)).is_set_to(gradient):
                place.copy_(gradient)
        return matrix

    def _columns(self, index: int, shape: torch.Size) -> Tensor:
        if index in self._given:  # An earlier backward pass ended here, and its caller may still hold the gradient.
            self._matrix = None
        matrix = self._allocated()
        self._given.add(index)
        return matrix.narrow(1, sum(self._widths[:index]), self._widths[index]).view(shape)

    def _allocated(self) -> Tensor:
        if self._matrix is None:
            width = sum(self._widths)
            self._matrix, self._given = self._empty(self._rows, width + -width % ROW_ALIGNMENT)[:, :width], set()
        return self._matrix


def gradient_place(x: Tensor) -> Callable[[], Tensor]:
    """A function for the backward pass, which gives an unwritten gradient of x [tokens, ...] with dense rows.

    Only a tensor's first reader gets its columns, since a second would overwrite them.
    """
    whole = x if x._base is None or "gradient_place" in vars(x) else x._base
    columns = vars(whole).pop("gradient_place", None)
    if columns and x._version == 0 and x.is_contiguous() and (len(x), x.shape[1:].numel()) == whole.shape:
        return partial(columns, x.shape)
    return partial(torch.empty, x.shape, dtype=x.dtype, device=x.device)
