"""The files of a chain. Each stage has a run folder in it, with its recipe and its log beside that."""

import json
from pathlib import Path

from k3lab.datamodules.files import write_atomically
from k3lab.errors import UserError
from k3lab.rl import budgets
from k3lab.runs.folder import RunFolder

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
