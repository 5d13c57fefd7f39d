"""Each problem's base budget b₀: estimated once from the cold-start model, and frozen."""

import json
import statistics
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from k3lab.datamodules.files import write_atomically
from k3lab.errors import UserError
from k3lab.rl.config import BudgetConfig
from k3lab.rl.problems import Problems
from k3lab.rl.ranks import Ranks
from k3lab.rl.sampler import Sampler
from k3lab.rl.tasks import Problem
from k3lab.rl.trajectories import Group, derive_seed

FILE = "budgets.json"


class Budget(NamedTuple):
    tokens: float  # b₀
    response_tokens: float  # ℓ₀, for the judge's rule on length.


@dataclass
class Budgets:
    """By the task's name and the problem's id. A problem whose samples were all lost has None, and no limit."""

    by_task: dict[str, dict[str, Budget | None]] = field(default_factory=dict)

    def of(self, task: str, problem_id: str) -> Budget | None:
        return self.by_task.get(task, {}).get(problem_id)

    def missing(self, problems: Problems) -> list[tuple[str, Problem]]:
        both = [*problems.of("train"), *problems.of("test")]
        return [(name, problem) for name, problem in both if problem.id not in self.by_task.get(name, {})]

    def estimate_missing(self, sampler: Sampler, problems: Problems, config: BudgetConfig, ranks: Ranks) -> None:
        """From the sampler's model as it is now, asked for the greatest effort. Every rank must call this."""
        groups = (
            Group(name, problems.tasks[name], problem, "max", _seed(problem)).with_members(config.samples)
            for name, problem in ranks.share(self.missing(problems))
        )
        sampler.begin(0)
        own = [(group.name, group.problem.id, _estimate(group, sampler, config)) for group in sampler.play(groups)]
        for name, problem_id, budget in sorted(item for rank in ranks.gather(own) for item in rank):
            self.by_task.setdefault(name, {})[problem_id] = budget

    def to_json(self) -> str:
        plain = {
            name: {problem: budget and budget._asdict() for problem, budget in budgets.items()}
            for name, budgets in self.by_task.items()
        }
        return json.dumps(plain, indent=1) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        return cls(
            {
                name: {
                    problem: None if saved is None else Budget(float(saved["tokens"]), float(saved["response_tokens"]))
                    for problem, saved in budgets.items()
                }
                for name, budgets in json.loads(text).items()
            }
        )

    def save(self, folder: Path) -> None:
        write_atomically(folder / FILE, self.to_json())

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Empty if the folder has none."""
        try:
            return cls.from_json((folder / FILE).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return cls()
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(
                f"cannot read the budgets in {folder / FILE} ({type(error).__name__}: {error}). Without that file, "
                "they are estimated again"
            ) from error


def _seed(problem: Problem) -> int:
    return derive_seed(zlib.crc32(problem.id.encode()))


def _estimate(group: Group, sampler: Sampler, config: BudgetConfig) -> Budget | None:
    if not group.scored:
        return None
    samples = [member for member in group.scored if member.correct] or group.scored
    tokens = np.quantile([group.length(member) for member in samples], config.quantile)
    response = statistics.median(len(sampler.tokenizer.encode(member.response)) for member in samples)
    return Budget(round(float(tokens), 2), float(response))
