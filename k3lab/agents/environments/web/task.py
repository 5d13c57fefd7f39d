"""The `web` environment: a page to build, and a browser that tries it and compares it with a reference."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from random import Random
from typing import Any

from k3lab.agents import GeneratedAgentTask, ToolError, World, tool
from k3lab.agents.actions import Answer, Script, Write
from k3lab.agents.environments.grading import delivered
from k3lab.agents.environments.web.browser import browse
from k3lab.agents.environments.web.pages import FILE, Page
from k3lab.agents.environments.web.scoring import reward
from k3lab.agents.environments.web.widgets import WIDGETS
from k3lab.agents.sandboxes import Limits, SandboxError, SandboxSpec, SnapshotError
from k3lab.agents.tools import Output
from k3lab.datamodules import Media
from k3lab.errors import UserError, require_positive
from k3lab.rl.tasks.base import Problem

LIMITS = Limits(processes=1024, disk_mb=256)  # Chromium has a few threads for each core.
MAX_STEPS = 20
_ELEMENT = "{tag} {text!r} at {box[0]:g}, {box[1]:g}, of {box[2]:g} by {box[3]:g} px"
_STEP = re.compile(r"click [A-Za-z][\w-]*|type [A-Za-z][\w-]*( .{0,100})?")


class Web(GeneratedAgentTask):
    """Args:
    widgets: The kinds of page to ask for.
    trials: Hidden sequences of clicks and typing that a page must answer as the reference does.
    pictures: Whether the request shows the reference, and the agent sees screenshots of its own page.
    page_seconds: For all the trials of a page, after which it counts as hung.
    """

    name = "web"
    max_turns = 16
    sandbox_spec = SandboxSpec(LIMITS)

    def __init__(
        self,
        widgets: Sequence[str] = tuple(WIDGETS),
        trials: int = 4,
        pictures: bool = False,
        page_seconds: float = 60.0,
        **harness: Any,
    ) -> None:
        super().__init__(**harness)
        self.widgets, self.trials, self.pictures, self.page_seconds = widgets, trials, pictures, page_seconds
        require_positive(self, "trials", "page_seconds")
        if not widgets or not set(widgets) <= WIDGETS.keys():
            raise UserError(f"widgets must list some of {', '.join(WIDGETS)}, got {list(widgets)}")

    def check(self) -> None:
        super().check()
        try:
            with self.sandboxes.start(SandboxSpec(replace(LIMITS, **self.limits))) as sandbox:
                browse(sandbox, ["<p>A page"], self.page_seconds)
        except SandboxError as error:
            raise UserError(
                f"web needs Playwright and Chromium in its sandboxes, and {error}\nOn Debian: pip install "
                "'k3lab[web]' && sudo apt-get install chromium-headless-shell"
            ) from None

    def draw(self, random: Random) -> tuple[dict[str, Any], int]:
        return {"widget": random.choice(self.widgets), "seed": random.getrandbits(48)}, 0

    def question(self, data: Mapping[str, Any]) -> Any:
        return Page(**data).request

    def world(self, problem: Problem, seed: int) -> "Site":
        page, random = Page(**problem.data), Random(f"{problem.id} {seed}")
        return Site(page, [page.widget.trial(random) for _ in range(self.trials)], self.pictures, self.page_seconds)


class Site(World):
    """The browser only ever runs in a fork, so the agent's processes never meet the reference or the trials."""

    def __init__(self, page: Page, trials: list[list[str]], pictures: bool, seconds: float) -> None:
        super().__init__()
        self.page, self.trials, self.pictures, self.seconds = page, trials, pictures, seconds

    def begin(self) -> Output:
        if not self.pictures:
            return self.page.request
        with self.sandbox.fork() as fork:
            (reference,) = browse(fork, [self.page.reference], self.seconds)
        return [Media(reference.screenshot, "png"), f"{self.page.request}\nThe picture shows how it should look."]

    @tool
    def open_page(self, steps: list[str] | None = None) -> Output:
        """Opens your page in a browser, takes the steps, each 'click ID' or 'type ID TEXT', and tells what it shows."""
        steps = steps or []
        if len(steps) > MAX_STEPS or not all(map(_STEP.fullmatch, steps)):
            raise ToolError(f"give at most {MAX_STEPS} steps, each 'click ID' or 'type ID TEXT'")
        try:
            with self.sandbox.fork() as fork:
                (visit,) = browse(fork, [None], self.seconds, steps=steps, ids=self.page.ids)
        except SnapshotError as error:
            raise ToolError(str(error)) from None
        lines = [f"Error: {error}" for error in visit.errors]
        for name, element in visit.elements.items():
            lines.append(f"{name}: {_ELEMENT.format(**element) if element else 'not to be seen'}")
        picture = [Media(visit.screenshot, "png")] if self.pictures and visit.screenshot else []
        return ["\n".join(lines), *picture]

    def grade(self, answer: str) -> float:
        if not delivered(self.sandbox, FILE):
            return 0.0
        try:
            with self.sandbox.fork() as fork:
                pages = [self.page.reference, None]
                reference, built = browse(fork, pages, self.seconds, ids=self.page.ids, trials=self.trials)
        except SnapshotError:
            return 0.0
        return reward(built, reference)

    def expert(self) -> Script:
        """Every value in the reference is in the request."""
        yield Write(FILE, self.page.reference)
        yield Answer(f"I have written {FILE}.")
