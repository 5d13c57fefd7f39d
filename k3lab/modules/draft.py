"""Tuning the MTP layer into a draft for speculative decoding, with the rest of the model frozen."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from k3lab.datamodules import Batch
from k3lab.errors import UserError, require_positive
from k3lab.model import K3, Trace
from k3lab.modules.draft_objective import log_acceptance
from k3lab.modules.objective import Losses
from k3lab.modules.pretrain import TextModule
from k3lab.modules.validation import Sums
from k3lab.optim import OptimConfig


@dataclass(frozen=True)
class DraftConfig:
    """The recipe's `draft` section."""

    steps: int = 7  # How far the draft runs ahead in training. All steps weigh the same.

    def __post_init__(self) -> None:
        require_positive(self, "steps")


class DraftModule(TextModule):
    """Minimises the loss of `draft_objective`. The model's own logits do not change."""

    sees_images = None

    def __init__(
        self,
        model: K3,
        optim: OptimConfig | None = None,
        config: DraftConfig | None = None,
        *,
        activation_checkpointing: bool = False,
    ) -> None:
        if model.mtp is None or model.mtp.fusion is None:
            raise UserError("a draft needs a model with num_nextn_predict_layers=1 and mtp_fusion=true")
        model.requires_grad_(False)
        model.mtp.requires_grad_(True)
        super().__init__(model, optim, activation_checkpointing=activation_checkpointing)
        self.steps = (config or DraftConfig()).steps

    def on_validation_epoch_start(self) -> None:
        self._sums = Sums(self.trainer.world_size)

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> Any:
        self._check(batch)
        log_chances, defined = log_acceptance(self.model, batch, self.steps)
        self._sums.add("nats", -log_chances.sum())
        for step, (own, counted) in enumerate(zip(log_chances, defined, strict=True), start=1):
            self._sums.add(f"accepted/{step}", (own.exp() * counted).sum())
            self._sums.add(f"targets/{step}", counted.sum())

    def on_validation_epoch_end(self) -> None:
        sums = self._sums.across_ranks()
        targets = {step: count for step in range(1, self.steps + 1) if (count := sums.get(f"targets/{step}"))}
        metrics = {f"val/acceptance/{step}": sums[f"accepted/{step}"] / count for step, count in targets.items()}
        loss = {"val/loss": sums["nats"] / sum(targets.values())} if targets else {}
        self.log_reduced({**loss, **metrics, "step": self.global_step})

    @property
    def _trained_layers(self) -> nn.Module:
        assert self.model.mtp is not None
        return self.model.mtp

    def _losses(self, batch: Batch, trace: Trace) -> Losses:
        self._check(batch)
        log_chances, defined = log_acceptance(self.model, batch, self.steps, trace)
        loss = -log_chances.sum()
        return Losses(loss, loss.detach()[None], defined.sum()[None])
