"""The noise of a ladder, drawn again from its residuals by size and by seed."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

Cell = tuple[Hashable, Hashable]  # A run's size and its seed.


def cells_of(sizes: Iterable[Hashable]) -> list[Cell]:
    """For runs whose seeds are not given: the nth run of each size has the nth seed."""
    seen, cells = Counter[Hashable](), list[Cell]()
    for size in sizes:
        cells.append((size, seen[size]))
        seen[size] += 1
    return cells


def resample(residuals: np.ndarray, cells: Sequence[Cell], fitted: int, resamples: int) -> np.ndarray:
    """[resamples, runs], for a fit of `fitted` parameters. Calls with the same cells draw alike, which pairs families.

    A size may lie off the curve in every seed, and a seed may be lucky at every size, so runs are not independent. Each
    resample draws whole sizes' mean residuals, and adds whole seeds' deviations from those means. What is a single
    run's own is in both, which errs towards wide intervals.
    """
    size, seed = (_numbered(labels) for labels in zip(*cells, strict=True))
    means = np.bincount(size, residuals) / np.bincount(size)
    deviations = np.zeros((len(means), seed.max() + 1))  # A missing run has none.
    deviations[size, seed] = residuals - means[size]

    random = np.random.default_rng(0)
    picks, scales = _draw(random, len(means), fitted, resamples)
    noise = means[picks[:, size]] * scales
    if seed.any():
        picks, scales = _draw(random, deviations.shape[1], 1, resamples)
        noise += deviations[size, picks[:, seed]] * scales
    return noise


def _draw(random: np.random.Generator, count: int, fitted: int, resamples: int) -> tuple[np.ndarray, np.ndarray]:
    """Which of `count` residuals each resample takes, and by how much it scales them.

    Residuals are smaller than the noise, and a few say little of its size. The chi-squared scale allows for both, as
    Student's t does; a plain bootstrap of five runs gives intervals that are much too narrow.
    """
    picks = random.integers(count, size=(resamples, count))
    return picks, np.sqrt(count / random.chisquare(count - fitted, size=(resamples, 1)))


def _numbered(labels: Sequence[Hashable]) -> np.ndarray:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(label, len(numbers)) for label in labels])
