"""The Newton-Schulz iteration with which Muon orthogonalises its updates."""

import torch
from torch import Tensor

COEFFICIENTS = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of each matrix in [batch, rows, columns] near 1. A zero matrix stays zero."""
    a, b, c = COEFFICIENTS
    norm = torch.linalg.vector_norm(matrices, dim=(-2, -1), keepdim=True)
    x = matrices / norm.clamp_min(1e-20)
    # The Gram matrix is taken along the shorter side.
    wide = x.size(-2) <= x.size(-1)
    for _ in range(ITERATIONS):
        gram = x @ x.mT if wide else x.mT @ x
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a) if wide else torch.baddbmm(x, x, polynomial, beta=a)
    return x
