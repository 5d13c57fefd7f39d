"""The Newton-Schulz iteration with which Muon orthogonalises its updates."""

import torch
from torch import Tensor

COEFFICIENTS = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5


def orthogonalize(matrices: Tensor, scale: float = 1.0) -> Tensor:
    """Bring the singular values of each matrix in [batch, rows, columns] near `scale`. A zero matrix stays zero.

    An iteration is X ← (aI + bA + cA²) X with A = XXᵀ. Experts are small, so memory traffic sets the time; completing
    the square, c (A + b/2c I)² + (a − b²/4c) I, leaves three products and no pass that adds matrices.
    """
    a, b, c = COEFFICIENTS
    x = matrices / torch.linalg.vector_norm(matrices, dim=(-2, -1), keepdim=True).clamp_min(1e-20)
    wide = x.size(-2) <= x.size(-1)  # The Gram matrix is taken along the shorter side.
    for factor in [1.0] * (ITERATIONS - 1) + [scale]:
        gram = torch.bmm(x, x.mT) if wide else torch.bmm(x.mT, x)
        gram.diagonal(dim1=1, dim2=2).add_(b / (2 * c))
        polynomial = torch.empty_like(gram).baddbmm_(gram, gram, beta=0, alpha=factor * c)
        polynomial.diagonal(dim1=1, dim2=2).add_(factor * (a - b * b / (4 * c)))
        x = torch.bmm(polynomial, x) if wide else torch.bmm(x, polynomial)
    return x
