"""Learning-rate schedules, as pure functions of the step: there is no state to save or to get out of step."""

import math

from k3lab.optim.config import OptimConfig


def lr_factor(config: OptimConfig, step: int, max_steps: int) -> float:
    """The share of the peak rate for update number `step`, counted from 1."""
    warmup = round(config.warmup_fraction * max_steps)
    if step <= warmup:
        return step / warmup
    if config.schedule == "cosine":
        remaining = (1 + math.cos(math.pi * (step - warmup) / (max_steps - warmup))) / 2
    else:
        decay = round(config.decay_fraction * max_steps)
        remaining = min(1, (max_steps - step) / decay) if decay else 1
    return config.final_lr_fraction + (1 - config.final_lr_fraction) * remaining
