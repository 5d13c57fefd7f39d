"""The LightningDataModule of RL: each optimizer step's batches are sampled from the policy as it then is."""

import itertools
import logging
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer

from k3lab.datamodules.module import BatchLoader
from k3lab.rl.batches import RolloutBatch, pack
from k3lab.rl.budgets import Budgets, are_needed
from k3lab.rl.config import BudgetConfig, RLConfig
from k3lab.rl.problems import Problems
from k3lab.rl.queue import RolloutQueue
from k3lab.rl.ranks import Ranks
from k3lab.rl.rewards import Scored, hold_tournament, score
from k3lab.rl.sampler import Sampler
from k3lab.rl.teachers import Teachers

log = logging.getLogger(__name__)


class RolloutDataModule(LightningDataModule):
    """One iteration of rollouts makes one optimizer step, in `accumulate_grad_batches` micro-batches.

    Args:
        prompts: N, on each rank.
        budgets: Those known already. Any that are needed besides are estimated before the first step.
    """

    trainer: Trainer

    def __init__(
        self,
        sampler: Sampler,
        problems: Problems,
        config: RLConfig,
        *,
        prompts: int,
        budgets: Budgets,
        budget_config: BudgetConfig,
        teachers: Teachers | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.sampler, self.problems, self.config, self.teachers = sampler, problems, config, teachers
        self.tokenizer, self.image_processor = sampler.tokenizer, sampler.image_processor
        self.prompts, self.budgets, self.budget_config, self.seed = prompts, budgets, budget_config, seed
        self.scored: list[Scored] = []  # Of the latest step, as are the verdicts.
        self.verdicts: Counter[str] = Counter()
        self.is_flat = False  # Whether no group of the latest step, on any rank, had unequal rewards.
        self.lost: Counter[str] = Counter()  # Over the whole run, by kind.
        self._batches: list[RolloutBatch] = []

    @property
    def needs_budgets(self) -> bool:
        return are_needed(self.config, self.problems)

    def setup(self, stage: str) -> None:
        self.ranks = Ranks(self.trainer.global_rank, self.trainer.world_size)
        self.queue = RolloutQueue(self.sampler, self.problems, self.config, self.prompts, self.seed, self.ranks)

    def teardown(self, stage: str) -> None:
        self.queue.close()
        for task in self.problems.tasks.values():
            if task.judge:
                task.judge.report_totals()

    def train_dataloader(self) -> BatchLoader:
        """Only numbers: Lightning fetches a batch ahead, and rollouts made then would be of the weights before."""
        return BatchLoader(itertools.count)  # type: ignore[arg-type]

    def val_dataloader(self) -> BatchLoader:
        """A single number, so that validation takes place. `TaskAccuracy` does the work."""
        return BatchLoader(lambda: iter([0]))  # type: ignore[list-item]

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if not self.trainer.training:
            return batch
        if not self._batches:
            self._batches = self._iterate()
        return self._batches.pop(0)

    def totals(self) -> dict[str, float]:
        """Sums over this rank's latest step. The names with a slash are logged as they are."""
        scored, groups = self.scored, {item.group for item in self.scored}
        totals = {
            "trajectories": len(scored),
            "groups": len(groups),
            "reward": sum(item.reward for item in scored),
            "accuracy": sum(item.member.correct for item in scored),
            "thinking_tokens": sum(item.member.thinking_tokens for item in scored),
            "output_tokens": sum(item.member.output_tokens for item in scored),
            "overruns": sum(item.overran for item in scored),
            "rollouts/carried": self.queue.unfinished,
            "rollouts/lost": self.lost.total(),
        }
        if not self.teachers:
            totals["flat_groups"] = len(groups - {item.group for item in scored if item.advantage})
        totals |= {f"rollouts/lost/{kind}": count for kind, count in self.lost.items()}
        return totals | {f"judge/{name}": count for name, count in self.verdicts.items()}

    def state_dict(self) -> dict[str, Any]:
        """Every rank's queue. All ranks must call it, as they do in `Trainer.save_checkpoint`."""
        lost = sum(self.ranks.gather(self.lost), Counter())
        queues = self.ranks.gather(self.queue.state_dict())
        return {"queues": queues, "budgets": self.budgets.to_json(), "lost": dict(lost)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.budgets.by_task = Budgets.from_json(state_dict["budgets"]).by_task
        if self.needs_budgets:
            self.budgets.check_unchanged(self.problems)
        self.queue.restore(state_dict["queues"])
        self.lost = Counter(state_dict["lost"] if self.ranks.rank == 0 else {})

    def _iterate(self) -> list[RolloutBatch]:
        trainer, folder = self.trainer, Path(self.trainer.default_root_dir)
        if trainer.global_step == 0 and self.needs_budgets:
            self.budgets.estimate_missing(self.sampler, self.problems, self.budget_config, self.ranks, folder)
            if trainer.is_global_zero:
                self._warn_of_unlimited_problems()
        if trainer.global_step == 0 and trainer.is_global_zero and self.budgets.by_task:
            self.budgets.save(folder)  # Even if unused here: a later stage inherits them.

        self.scored, self.verdicts = [], Counter()
        for group in self.queue.collect(trainer.global_step):
            budget = self.budgets.of(group.name, group.problem.id)
            shares = {} if self.teachers else hold_tournament(group, budget, self.sampler, self.verdicts)
            self.scored += score(group, budget, self.config, trainer.global_step / trainer.max_steps, shares)
            self.lost.update(member.lost for member in group.members if member.lost)

        parts = _deal(self.scored, trainer.accumulate_grad_batches)
        batches = [pack([s for item in part for s in item.member.segments], self.sampler) for part in parts]
        if self.teachers:
            with trainer.precision_plugin.forward_context():
                taught = self.teachers.log_probs(parts, self.sampler, trainer.strategy.root_device)
            for batch, log_probs in zip(batches, taught, strict=True):
                batch.teacher_log_probs = log_probs
        else:
            self.is_flat = not any(self.ranks.gather(any(item.advantage for item in self.scored)))
            for batch, part in zip(batches, parts, strict=True):
                lengths = torch.tensor([item.member.output_tokens for item in part], dtype=torch.int64)
                batch.advantages = torch.tensor([item.advantage for item in part]).repeat_interleave(lengths)
        return batches

    def _warn_of_unlimited_problems(self) -> None:
        budgets = [(self.problems.tasks[name], self.budgets.of(name, p.id)) for name, p in self.problems.of("train")]
        if lost := sum(budget is None for _, budget in budgets):
            log.warning("%d of %d problems have no limit on length: all their samples were lost.", lost, len(budgets))
        judged = [budget for task, budget in budgets if budget and task.judge and task.judge.config.sigma]
        if silent := sum(not budget.response_tokens for budget in judged):
            log.warning(
                "σ does not apply to %d of %d problems: no sample of theirs came to a response.", silent, len(judged)
            )


def _deal(scored: list[Scored], count: int) -> list[list[Scored]]:
    """Parts of about equal size in tokens."""
    by_size = sorted(scored, key=lambda item: sum(len(segment.sequence.ids) for segment in item.member.segments))
    return [by_size[index::count] for index in range(count)]
