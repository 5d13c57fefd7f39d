"""The black box: a tariff that is linear within each of a few bands."""

from itertools import pairwise, permutations
from random import Random
from typing import NamedTuple

INPUTS = range(1000)
MIN_WIDTH = 100  # More than an agent can ever see of one band.
MAX_BANDS = 4


class Band(NamedTuple):
    start: int
    stop: int
    slope: int
    offset: int

    @property
    def inputs(self) -> range:
        return range(self.start, self.stop)

    def at(self, x: int) -> int:
        return self.slope * x + self.offset


def draw_bands(random: Random, count: int) -> list[Band]:
    """No band's line passes through a point of another, so one query says whether an input lies in a band."""
    while True:
        edges = [INPUTS.start, *sorted(random.sample(INPUTS, count - 1)), INPUTS.stop]
        bands = [Band(*edge, random.randint(1, 20), random.randint(-500, 500)) for edge in pairwise(edges)]
        if all(len(band.inputs) >= MIN_WIDTH for band in bands) and not any(
            one.at(x) == other.at(x) for one, other in permutations(bands, 2) for x in one.inputs
        ):
            return bands


def output(bands: list[Band], x: int) -> int:
    return next(band for band in bands if x in band.inputs).at(x)


def as_python(bands: list[Band]) -> str:
    branches = (f"    if x < {band.stop}:\n        return {band.slope} * x + {band.offset}\n" for band in bands)
    return f"def box(x):\n{''.join(branches)}".replace("+ -", "- ")
