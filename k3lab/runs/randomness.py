"""Random state that needs no saving."""

import random
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer


def seed_generators(seed: int) -> None:
    """Python's, NumPy's and torch's on the CPU."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


class SeedEachStep(Callback):
    """Seeds every generator from the run's seed, the rank and the step.

    A step then draws the same numbers whether or not the run was resumed, validated or sampled from before it.
    """

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self._seeded_step: int | None = None

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if trainer.global_step == self._seeded_step:
            return
        self._seeded_step = trainer.global_step
        seed = int(np.random.SeedSequence([self.seed, trainer.global_rank, trainer.global_step]).generate_state(1)[0])
        seed_generators(seed)
        if pl_module.device.type != "cpu":
            torch.get_device_module(pl_module.device).manual_seed(seed)
