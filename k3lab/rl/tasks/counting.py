"""General domain: count the red dots in a picture."""

import io
from collections.abc import Mapping, Sequence
from random import Random
from typing import Any

from PIL import Image, ImageDraw

from k3lab.datamodules.samples import Media, Message
from k3lab.rl.tasks.base import Environment, Problem, digest
from k3lab.rl.tasks.generated import GeneratedTask, Style, check_range, exact_answer

QUESTION = "How many red dots?"
SPOT = 14  # pixels: one patch, which holds at most one dot
ROWS, COLUMNS = 2, 3  # of cells. A cell has 2 × 2 spots, and is one image token.
CELLS = ROWS * COLUMNS
RADII = (3, 4, 5, 6)  # They vary, so that the amount of red does not give the count.

# The cells that each style counts at one glance, by name. Cells are numbered down the columns.
GLANCES: dict[Style, dict[str, range]] = {
    "short": {"[all]": range(CELLS)},
    "medium": {f"[column {column + 1}]": range(column * ROWS, (column + 1) * ROWS) for column in range(COLUMNS)},
    "long": {f"[cell {cell + 1}]": range(cell, cell + 1) for cell in range(CELLS)},
}


class Counting(GeneratedTask):
    """Red dots among blue ones. A trace counts the picture cell by cell, column by column, or all at once.

    Args:
        dots: The fewest and the most red dots. Up to half of the other spots hold a blue one.
    """

    name = "counting"

    def __init__(self, dots: tuple[int, int] = (3, 14)) -> None:
        check_range("dots", dots, 1, 4 * CELLS - 1)
        self.dots = dots
        names = [name for glances in GLANCES.values() for name in glances]
        self.words = [QUESTION, *names, *(f"[+{count}]" for count in range(dots[1] + 1))]

    def draw(self, random: Random) -> tuple[dict[str, Any], int]:
        spots, red = random.sample(range(4 * CELLS), 4 * CELLS), random.randint(*self.dots)
        blue = random.randint(0, (len(spots) - red) // 2)
        return {"red": sorted(spots[:red]), "blue": sorted(spots[red : red + blue])}, red

    def question(self, data: Mapping[str, Any]) -> Any:
        return data["red"]

    def environment(self, problem: Problem, seed: int = 0) -> Environment:
        return exact_answer([_picture(problem.data), QUESTION], len(problem.data["red"]))

    def solve(self, problem: Problem, style: Style) -> Sequence[Message]:
        thought, total = "", 0
        for name, cells in GLANCES[style].items():
            seen = sum(spot // 4 in cells for spot in problem.data["red"])
            total += seen
            thought += f"{name}[+{seen}]{total}"
        return [Message("assistant", [str(total)], thought)]


def _picture(data: Mapping[str, Any]) -> Media:
    random = Random(digest(data))
    image = Image.new("RGB", (2 * SPOT * COLUMNS, 2 * SPOT * ROWS), "white")
    draw = ImageDraw.Draw(image)
    for colour in ("red", "blue"):
        for spot in data[colour]:
            (column, row), (down, right) = divmod(spot // 4, ROWS), divmod(spot % 4, 2)
            radius = random.choice(RADII)
            x, y = (
                SPOT * at + random.randint(radius, SPOT - 1 - radius) for at in (2 * column + right, 2 * row + down)
            )
            draw.circle((x, y), radius, colour)
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return Media(file.getvalue(), "png")
