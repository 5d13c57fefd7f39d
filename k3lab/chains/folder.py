"""The files of a chain. Each stage has a run folder in it, with its recipe and its log beside that."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from k3lab.datamodules.files import write_atomically
from k3lab.errors import UserError
from k3lab.rl import budgets
from k3lab.runs.folder import RunFolder
from k3lab.runs.summary import read_summary

FORMAT = 1


class ChainFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = path / "chain.json"
        self.summary = path / "summary.json"
        self.checkpoints = path / "checkpoints"  # A link to the last stage's, which makes the folder a model.
        self.budgets = path / budgets.FILE  # Likewise, so that RL from the chain keeps the cold start's.
        self.report = path / "report.md"
        self.plot = path / "effort.png"

    def run(self, stage: str) -> RunFolder:
        return RunFolder(self.path / stage)

    def recipe(self, stage: str) -> Path:
        return self.path / f"{stage}.yaml"

    def log(self, stage: str) -> Path:
        return self.path / f"{stage}.log"

    def built_on(self, stage: str) -> Path:
        """Inside the stage's folder, so that it is set aside with it."""
        return self.run(stage).path / "built_on.json"

    def note_sources(self, stage: str, needs: Iterable[str]) -> None:
        """Record the finished stages that this one builds on, as they are now."""
        if sources := {name: self._identity(name) for name in sorted(needs)}:
            write_atomically(self.built_on(stage), json.dumps({"format": FORMAT, "stages": sources}, indent=2) + "\n")

    def sources_changed(self, stage: str, needs: Iterable[str]) -> bool:
        """Whether one of them has been trained since. A stage without a record is taken to be up to date."""
        path = self.built_on(stage)
        try:
            noted = dict(json.loads(path.read_bytes())["stages"])
        except FileNotFoundError:
            return False
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"cannot read {path} ({error}). Without it, {stage} counts as up to date") from error
        return any(noted[name] != self._identity(name) for name in needs if name in noted)

    def _identity(self, stage: str) -> dict[str, Any]:
        """The last training metrics tell two runs of as many steps apart, and survive a copy of the folder."""
        summary = read_summary(self.run(stage)) or {}
        return {name: value for name, value in summary.items() if name == "step" or name.startswith("train/")}

    def check_usable(self, stages: list[str]) -> None:
        """A chain writes over nothing that it did not make."""
        if self.manifest.exists():
            return
        RunFolder(self.path).check_usable()
        ours = (self.path / "recipe.yaml", self.budgets, self.report, self.plot, *map(self.recipe, stages))
        if found := [path.name for path in ours if path.exists()]:
            raise UserError(f"{self.path} is not a chain, yet it holds {', '.join(found)}. Choose another run.dir")

    def write_stages(self, stages: list[str]) -> None:
        write_atomically(self.manifest, json.dumps({"format": FORMAT, "stages": stages}, indent=2) + "\n")

    def read_stages(self) -> list[str]:
        try:
            return [str(name) for name in json.loads(self.manifest.read_bytes())["stages"]]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"cannot read {self.manifest} ({error}). The chain's command writes it again") from error
