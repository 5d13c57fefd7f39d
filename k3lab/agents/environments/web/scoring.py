"""A page's reward, from what the browser saw of it and of the reference."""

import io
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from PIL import Image

from k3lab.agents.environments.web.browser import Visit

CELL = 4  # Pixels are averaged over squares of this side, so that the edges of letters matter little.
SAME_COLOUR = 32  # The most that a channel may differ by, of 255.
ALIKE = 0.95  # Two faithful pages still differ a little. From here on, a likeness counts as whole.


def reward(page: Visit, reference: Visit) -> float:
    """Looks only scale the share of trials that pass, so a picture of the reference earns nothing."""
    if page.errors:
        return 0.0
    behaviour = fmean(ours == theirs for ours, theirs in zip(page.trials, reference.trials, strict=True))
    structure = fmean(_element_likeness(page.elements[name], wanted) for name, wanted in reference.elements.items())
    likeness = fmean(min(1.0, part / ALIKE) for part in (structure, pixel_likeness(page, reference)))
    return behaviour * (1 + likeness) / 2


def pixel_likeness(page: Visit, reference: Visit) -> float:
    """The share of cells of the right colour. The background, most of any page, counts for half."""
    ours, theirs = _cells(page.screenshot), _cells(reference.screenshot)
    is_right = np.abs(ours - theirs).max(-1) <= SAME_COLOUR
    is_background = (theirs == theirs[-1, 0]).all(-1)
    return float(is_right[is_background].mean() + is_right[~is_background].mean()) / 2


def _cells(png: bytes) -> np.ndarray:
    return np.asarray(Image.open(io.BytesIO(png), formats=["PNG"]).convert("RGB").reduce(CELL), dtype=np.int16)


def _element_likeness(ours: Mapping[str, Any] | None, theirs: Mapping[str, Any] | None) -> float:
    if not ours or not theirs or (ours["tag"], ours["text"]) != (theirs["tag"], theirs["text"]):
        return 0.0
    return _overlap(ours["box"], theirs["box"])


def _overlap(one: Sequence[float], other: Sequence[float]) -> float:
    """Intersection over union, of boxes given as left, top, width and height."""
    width, height = (max(0, min(one[i] + one[i + 2], other[i] + other[i + 2]) - max(one[i], other[i])) for i in (0, 1))
    return width * height / (one[2] * one[3] + other[2] * other[3] - width * height)
