"""What the callbacks share: when to log, and where pictures go."""

from pathlib import Path

from lightning.pytorch import LightningModule, Trainer
from matplotlib.figure import Figure

from k3lab.errors import UserError
from k3lab.modules import TextModule


def k3_module(module: LightningModule) -> TextModule:
    if not isinstance(module, TextModule):
        raise UserError(f"k3lab's callbacks watch a TextModule or VisionLanguageModule, not {type(module).__name__}")
    return module


def ends_step(trainer: Trainer, batch_idx: int) -> bool:
    """Whether this micro-batch is the last of its optimizer step."""
    return (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch


def output_path(trainer: Trainer, name: str) -> Path:
    path = Path(trainer.default_root_dir) / name
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def save_figure(trainer: Trainer, figure: Figure, name: str) -> None:
    figure.savefig(output_path(trainer, name), dpi=120)
