"""The `software` environment: a repository to change, and hidden tests that run on a fork of it."""

import re
from collections.abc import Mapping
from pathlib import Path
from random import Random
from typing import Any

from k3lab.agents import World
from k3lab.agents.actions import Answer, Edit, Read, Run, Script, Write
from k3lab.agents.environments.grading import failures
from k3lab.agents.environments.recorded import RecordedTask
from k3lab.agents.environments.software.exercises import parse_exercise
from k3lab.agents.environments.software.repositories import draw_repository
from k3lab.agents.sandboxes import SandboxSpec
from k3lab.rl.tasks.base import Problem


class Software(RecordedTask):
    """Args:
    train: JSON Lines in HumanEval's layout or MBPP's. Without files, each problem is a generated repository.
    test: Likewise. Without it, an eighth of `train` is held out.
    """

    name = "software"
    max_turns = 20
    sandbox_spec = SandboxSpec()

    def __init__(self, train: Path | None = None, test: Path | None = None, **harness: Any) -> None:
        super().__init__(**harness)
        if train or test:
            self.read(train, test, parse_exercise)

    def draw(self, random: Random) -> tuple[dict[str, Any], int]:
        return draw_repository(random), 0

    def question(self, data: Mapping[str, Any]) -> Any:
        return data["files"]

    def world(self, problem: Problem, seed: int) -> "Repository":
        return Repository(problem.data)


class Repository(World):
    def __init__(self, data: Mapping[str, Any]) -> None:
        super().__init__()
        self.data = data

    def files(self) -> dict[str, str]:
        return self.data["files"]

    def begin(self) -> str:
        return self.data["request"]

    def grade(self, answer: str) -> float:
        """All or nothing, since most tests pass before the change."""
        failed = failures(self.sandbox, self.data["tests"], self.data["functions"], self.data["setup"])
        return float(not any(failed))

    def expert(self) -> Script:
        """It knows the fix, and applies it after the steps that would find it."""
        path, old, new = (self.data["fix"].get(key) for key in ("path", "old", "new"))
        if old is None:
            yield Read(path)
            yield Write(path, new)
        else:
            report = yield Read("series/report.py")
            for module in dict.fromkeys(re.findall(r"^from series\.(\w+)", report, re.MULTILINE)):
                if old in (yield Read(f"series/{module}.py")):
                    break
            yield Edit(path, old, new)
            yield Run("python tests.py")
        yield Answer(f"I have changed {path}.")
