"""A wall of panels, too large to take in at once. Some have coloured frames, and each has a small code and dots."""

from functools import cache
from random import Random
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

COLOURS = {
    "red": (220, 30, 30),
    "green": (20, 160, 40),
    "blue": (30, 70, 230),
    "yellow": (240, 210, 0),
    "purple": (150, 40, 190),
}
GREY, INK = (190, 190, 190), (60, 60, 110)  # Only the dots are black.
SIDE, PANEL, FRAME, SPOT = 8, 112, 6, 8  # panels along a side; then pixels
SPOTS = [(x, y) for x in range(16, PANEL - 16, SPOT) for y in range(32, PANEL - 16, SPOT)]
DOTS = (10, 60)


class Panel(NamedTuple):
    colour: str | None
    code: int
    dots: list[tuple[int, int]]


def draw_panels(seed: int) -> list[Panel]:
    random = Random(seed)
    colours = random.sample([*COLOURS, *[None] * (SIDE**2 - len(COLOURS))], SIDE**2)
    return [Panel(c, random.randint(1000, 9999), random.sample(SPOTS, random.randint(*DOTS))) for c in colours]


def paint(panels: list[Panel]) -> Image.Image:
    image = Image.new("RGB", (SIDE * PANEL, SIDE * PANEL), "white")
    draw = ImageDraw.Draw(image)
    for index, panel in enumerate(panels):
        top, left = (PANEL * place for place in divmod(index, SIDE))
        outline = COLOURS[panel.colour] if panel.colour else GREY
        draw.rectangle((left + 2, top + 2, left + PANEL - 3, top + PANEL - 3), outline=outline, width=FRAME)
        draw.text((left + 16, top + 13), str(panel.code), INK, _font())
        for x, y in panel.dots:
            draw.rectangle((left + x, top + y, left + x + 2, top + y + 2), "black")
    return image


@cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(11)
