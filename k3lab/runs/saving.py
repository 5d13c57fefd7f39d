"""Write checkpoints so that a kill or a full disk cannot spoil one."""

import os
import time
from pathlib import Path
from signal import Signals
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from k3lab.checkpoints import checkpoints_in
from k3lab.config.schema import RunConfig
from k3lab.errors import RunStopped
from k3lab.modules import NonFiniteLossError
from k3lab.runs.console import warn
from k3lab.runs.folder import RunFolder
from k3lab.runs.signals import StopSignals


def what_survives(folder: RunFolder) -> str:
    newest = checkpoints_in(folder.path)[:1]
    return f"The last good checkpoint is {newest[0]}." if newest else "There is no checkpoint yet."


class AtomicCheckpointIO(TorchCheckpointIO):
    """Streams to a file beside the target, and renames it once it is on the disk."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        path = Path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.partial")
        try:
            with partial.open("wb") as file:
                torch.save(checkpoint, file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        except RuntimeError as error:  # torch's writer fails a second time as it closes, and hides the cause
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise
        finally:
            partial.unlink(missing_ok=True)


class Checkpointer:
    """Decides after each optimizer step, on every rank alike, whether to save and whether to stop."""

    def __init__(self, run: RunConfig, signals: StopSignals, *, enabled: bool = True) -> None:
        self.run = run
        self.folder = RunFolder(run.dir)
        self.signals = signals
        self.enabled = enabled
        self._saved_at = time.monotonic()
        # On the CPU, so that agreeing never waits for a GPU.
        self._group: Any = torch.distributed.new_group(backend="gloo") if torch.distributed.is_initialized() else None

    def after_step(self, trainer: Trainer, *, at_validation: bool, last: bool) -> None:
        step, every, minutes = trainer.global_step, self.run.checkpoint_every, self.run.checkpoint_minutes
        overdue = minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes
        signal, is_overdue = self._highest(self.signals.received, overdue)
        due = last or signal or is_overdue or (step % every == 0 if every else at_validation)
        failure = self._save(trainer) if due and self.enabled else None

        if failure and (last or signal):
            message = f"{failure} {what_survives(self.folder)} Make room, then run the same command."
            raise RunStopped(message, on_every_rank=True)
        if failure:
            warn(f"{failure} {what_survives(self.folder)} Training goes on, and the next save will try again.")
        elif signal and not last:
            message = f"Stopped by {Signals(signal).name} after step {step:,}. {what_survives(self.folder)}"
            raise RunStopped(f"{message} The same command continues the run.", 128 + signal, on_every_rank=True)

    def _save(self, trainer: Trainer) -> str | None:
        """Returns why it failed, if it did."""
        path = self.folder.checkpoints / f"step-{trainer.global_step:09d}.ckpt"
        # The loss vouches for the weights before an update, and these are the ones after it.
        for name, tensor in trainer.lightning_module.state_dict().items():
            if not tensor.isfinite().all():
                raise NonFiniteLossError(trainer.global_step, "update", name.removeprefix("model."))
        number = 0
        try:
            trainer.save_checkpoint(path, weights_only=False)
        except OSError as error:
            number = error.errno or -1
            trainer.strategy.barrier()  # the one at the end of save_checkpoint, where the other ranks are waiting
        self._saved_at = time.monotonic()
        if number := self._highest(abs(number))[0]:
            return f"Could not save {path}: {os.strerror(number)}."
        if trainer.is_global_zero and self.run.keep_checkpoints:
            for old in checkpoints_in(self.folder.path)[self.run.keep_checkpoints :]:
                old.unlink()
        return None

    def _highest(self, *values: int) -> list[int]:
        if self._group is None:
            return list(values)
        shared = torch.tensor(values, dtype=torch.int64)
        torch.distributed.all_reduce(shared, torch.distributed.ReduceOp.MAX, group=self._group)
        return shared.tolist()
