"""What a recipe holds. The model, the data and the optimizer bring their own sections."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from k3lab.config.parse import to_plain
from k3lab.datamodules import DataConfig
from k3lab.errors import UserError
from k3lab.model import ModelConfig
from k3lab.model.plugins import Plugin
from k3lab.ops.dispatch import Kernels
from k3lab.optim import OptimConfig


@dataclass(frozen=True)
class RunConfig:
    dir: Path  # When a recipe leaves it out, it is named after the recipe and its overrides.
    seed: int = 0
    init_from: Path | None = None  # A run folder, a checkpoint or a Hugging Face folder to take the weights from.
    trust_code: bool = False  # Lets that model import the plug-in classes it names.
    kernels: Kernels = "auto"
    activation_checkpointing: bool = False
    cuda_graphs: bool = False
    threads: int | None = None  # Of PyTorch's operations on a CPU. None leaves its default, one for each core.
    checkpoint_every: int | None = None  # Optimizer steps. None saves after each validation.
    checkpoint_minutes: float | None = 15.0  # Also save whenever the last checkpoint is this old.
    keep_checkpoints: int | None = 3  # None keeps them all.

    def __post_init__(self) -> None:
        if not 0 <= self.seed < 2**32:
            raise UserError(f"seed must be from 0 to {2**32 - 1}, not {self.seed}")
        for name in ("threads", "checkpoint_every", "checkpoint_minutes", "keep_checkpoints"):
            if (value := getattr(self, name)) is not None and value <= 0:
                raise UserError(f"{name} must be positive or null, not {value}")
        if self.init_from and self.init_from.resolve().is_relative_to(self.dir.resolve()):
            raise UserError(f"init_from ({self.init_from}) is inside run.dir; give the new run a folder of its own")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    description: str = ""
    run: RunConfig
    model: ModelConfig
    data: DataConfig
    optim: OptimConfig = field(default_factory=OptimConfig)
    trainer: dict[str, Any] = field(default_factory=dict)  # Arguments of Lightning's Trainer.
    callbacks: dict[str, Plugin] = field(default_factory=dict)
    loggers: dict[str, Plugin] = field(default_factory=dict)

    @property
    def max_steps(self) -> int:
        return self.trainer["max_steps"]

    def to_dict(self) -> dict[str, Any]:
        return to_plain(self)

    def to_yaml(self) -> str:
        """Every setting, as a recipe that reads back the same."""
        return yaml.dump(self.to_dict(), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        ambiguous = text[:1] in "0123456789+-.?" or text.lower() == "none"
        return self.represent_scalar("tag:yaml.org,2002:str", text.replace("${", "\\${"), "'" if ambiguous else None)

    def represent_items(self, items: list[Any]) -> yaml.SequenceNode:
        short = len(items) <= 8 and not any(isinstance(item, dict) for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=short)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(list, _Dumper.represent_items)
