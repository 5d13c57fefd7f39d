"""The problems of a run, and the order in which they are asked."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Literal

import numpy as np

from k3lab.errors import UserError
from k3lab.rl.config import RolloutConfig
from k3lab.rl.tasks import Problem, Task
from k3lab.rl.trajectories import Group, derive_seed

Split = Literal["train", "test"]


class Problems:
    def __init__(self, tasks: Mapping[str, Task], config: RolloutConfig) -> None:
        self.tasks = {name: tasks[name] for name in config.tasks or tasks}
        for task in self.tasks.values():
            task.check()
        self.efforts = config.efforts
        counts: dict[Split, int] = {"train": config.problems, "test": config.val_problems}
        self._problems = {
            (name, split): task.problems(split, count)
            for name, task in self.tasks.items()
            for split, count in counts.items()
        }
        for (name, split), problems in self._problems.items():
            if not problems:
                raise UserError(f"tasks.{name} has no {split} problems")

    def of(self, split: Split) -> Iterator[tuple[str, Problem]]:
        """Each with its task's name."""
        return ((name, problem) for name in self.tasks for problem in self._problems[name, split])

    def training_group(self, number: int, seed: int) -> Group:
        """The prompt at this place in the endless stream, without members yet.

        Tasks take turns, as do efforts within a task, and each pass over a task's problems has an order of its own.
        """
        asked, turn = divmod(number, len(self.tasks))
        name = list(self.tasks)[turn]
        problems = self._problems[name, "train"]
        passes, place = divmod(asked, len(problems))
        problem = problems[_order(len(problems), derive_seed(seed, turn, passes))[place]]
        effort = self.efforts[asked % len(self.efforts)]
        return Group(name, self.tasks[name], problem, effort, derive_seed(seed, number))


@lru_cache(maxsize=64)
def _order(count: int, seed: int) -> list[int]:
    return np.random.default_rng(seed).permutation(count).tolist()
