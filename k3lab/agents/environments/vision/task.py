"""The `vision` environment: the request shows a thumbnail, and the details are in a file."""

from functools import cached_property
from random import Random
from typing import Any

from PIL import Image

from k3lab.agents import GeneratedAgentTask, World
from k3lab.agents.actions import Answer, Run, Script, Write
from k3lab.agents.environments.answers import matches
from k3lab.agents.environments.vision.pictures import as_png, checksums, shown
from k3lab.agents.environments.vision.scene import COLOURS, Panel, draw_panels, paint
from k3lab.agents.sandboxes import SandboxSpec
from k3lab.agents.tools import Output
from k3lab.errors import require_positive
from k3lab.rl.tasks.base import Problem

WALL = "wall.png"
QUESTIONS = {"code": "What code is written", "dots": "How many black dots are there"}

PROGRAM = """\
import numpy as np
from PIL import Image

wall = Image.open("wall.png")
ys, xs = np.nonzero((np.array(wall) == {colour}).all(-1))
panel = wall.crop((xs.min(), ys.min(), xs.max() + 1, ys.max() + 1))
panel.resize((2 * panel.width, 2 * panel.height)).save("panel.png")
"""
COUNTING = """\
black = np.array(panel).sum(-1) == 0
print((black[1:, 1:] & ~black[:-1, 1:] & ~black[1:, :-1]).sum(), "dots")
"""


class Vision(GeneratedAgentTask):
    """Args:
    side: Every picture that the agent sees is shrunk to fit in a square of so many pixels. The wall has 896.
    """

    name = "vision"
    max_turns = 10
    sandbox_spec = SandboxSpec()

    def __init__(self, side: int = 224, **harness: Any) -> None:
        super().__init__(**harness)
        self.side = side
        require_positive(self, "side")

    def draw(self, random: Random) -> tuple[dict[str, Any], int]:
        colour, asked = random.choice(list(COLOURS)), random.choice(list(QUESTIONS))
        return {"seed": random.getrandbits(48), "colour": colour, "asked": asked}, 0

    def world(self, problem: Problem, seed: int) -> "Wall":
        return Wall(self.side, **problem.data)


class Wall(World):
    def __init__(self, side: int, seed: int, colour: str, asked: str) -> None:
        super().__init__()
        self.side, self.seed, self.colour, self.asked = side, seed, colour, asked

    @cached_property
    def panels(self) -> list[Panel]:
        return draw_panels(self.seed)

    @cached_property
    def image(self) -> Image.Image:
        return paint(self.panels)

    @property
    def solution(self) -> str:
        panel = next(panel for panel in self.panels if panel.colour == self.colour)
        return str(panel.code if self.asked == "code" else len(panel.dots))

    def files(self) -> dict[str, bytes]:
        return {WALL: as_png(self.image).data}

    def begin(self) -> Output:
        self.state["pictures"] = checksums(self.sandbox)
        return [
            as_png(self.image, self.side),
            f"This is a thumbnail of {WALL}. {QUESTIONS[self.asked]} in the panel with the {self.colour} frame? Python "
            "has Pillow and NumPy, and you are shown each picture that a command saves. Reply with the number alone.",
        ]

    def after_command(self) -> Output:
        before, now = self.state["pictures"], checksums(self.sandbox)
        self.state["pictures"] = now
        return shown(self.sandbox, sorted(path for path in now if now[path] != before.get(path)), self.side)

    def grade(self, answer: str) -> float:
        return float(matches(answer, [self.solution]))

    def expert(self) -> Script:
        """It counts by computing. A script has no eyes, so once it has zoomed in on a code it is told what that is."""
        counts = self.asked == "dots"
        yield Write("look.py", PROGRAM.format(colour=COLOURS[self.colour]) + COUNTING * counts)
        printed = yield Run("python look.py")
        yield Answer(printed.split()[0] if counts else self.solution)
