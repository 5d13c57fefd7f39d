"""One picture of many samples, as the model will see them."""

import math
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from k3lab.datamodules.samples import Sample

_COLUMNS = 6
_TILE_PIXELS = 256


class Tile(NamedTuple):
    image: Image.Image
    size: tuple[int, int]  # at which the model sees it
    text: str

    @classmethod
    def of(cls, image: Image.Image, sample: Sample) -> "Tile":
        parts = [*sample.parts, *(part for message in sample.messages for part in message.content)]
        text = " ".join(part[:200] for part in parts if isinstance(part, str))
        small = image.copy()
        small.thumbnail((_TILE_PIXELS, _TILE_PIXELS))
        return cls(small, image.size, text[:200])


def draw_contact_sheet(tiles: Sequence[Tile], path: Path) -> None:
    from matplotlib.figure import Figure

    columns, rows = min(_COLUMNS, len(tiles)), math.ceil(len(tiles) / _COLUMNS)
    figure = Figure(figsize=(2.6 * columns, 3.2 * rows), layout="constrained")
    for index, tile in enumerate(tiles, 1):
        axes = figure.add_subplot(rows, columns, index, xticks=[], yticks=[], anchor="N")
        axes.imshow(tile.image, interpolation="nearest")
        axes.set_title("{}x{}".format(*tile.size), fontsize=8)
        axes.set_xlabel(textwrap.fill(tile.text, 40, max_lines=3), fontsize=8, parse_math=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")  # a script that the font lacks
        figure.savefig(path, dpi=100)
