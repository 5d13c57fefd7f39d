"""The checkpoint file: Lightning's, with an entry of ours that makes it a complete model."""

import logging
import pickle
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch

from k3lab.datamodules import Tokenizer
from k3lab.errors import UserError
from k3lab.model import ModelConfig
from k3lab.vision import ImageProcessor

KEY = "k3lab"
RECIPE_KEY = "k3lab_recipe"  # Only in the checkpoints of `fit`.
FORMAT_VERSION = 1

log = logging.getLogger(__name__)


class DamagedCheckpointError(UserError):
    """A checkpoint file that is cut short or corrupt."""


def describe_model(
    config: ModelConfig, tokenizer: Tokenizer | None, image_processor: ImageProcessor | None
) -> dict[str, Any]:
    """What goes under `KEY`. Plain containers only, so that the file loads with `weights_only=True`."""
    return {
        "format_version": FORMAT_VERSION,
        "model": config.to_dict(),
        "tokenizer": tokenizer.to_json() if tokenizer else None,
        "image_processor": image_processor.to_dict() if image_processor else None,
    }


def checkpoints_in(run_dir: Path) -> list[Path]:
    """A run folder's checkpoints, newest first."""
    return sorted((run_dir / "checkpoints").glob("step-*.ckpt"), reverse=True)


def read_checkpoint(file: Path, verify: bool = True) -> dict[str, Any]:
    """Map a checkpoint into memory without running any code from it. `verify` reads it all, to check its checksums."""
    try:
        with zipfile.ZipFile(file) as archive:
            if verify and (record := archive.testzip()):
                raise zipfile.BadZipFile(f"{record} fails its checksum")
        checkpoint = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise UserError(f"{file} holds Python objects, and k3lab loads only tensors and plain containers") from error
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, RuntimeError, ValueError) as error:
        raise DamagedCheckpointError(f"{file} is damaged or is no checkpoint: {error}") from error
    if not isinstance(checkpoint, dict) or KEY not in checkpoint:
        raise UserError(f"{file} was not written by a k3lab module")
    if (version := checkpoint[KEY]["format_version"]) > FORMAT_VERSION:
        raise UserError(f"{file} has format {version}, and this k3lab reads up to {FORMAT_VERSION}; upgrade k3lab")
    return checkpoint


def read_newest_checkpoint(run_dir: Path, verify: bool = True) -> dict[str, Any]:
    """The newest of a run's checkpoints that is whole."""
    for file in checkpoints_in(run_dir):
        try:
            return read_checkpoint(file, verify)
        except DamagedCheckpointError as error:
            log.warning("%s; trying the one before it", error)
    if not checkpoints_in(run_dir) and (others := sorted((run_dir / "checkpoints").glob("*.ckpt"))):
        raise UserError(f"`fit` did not write {run_dir}; name one of its checkpoints, such as {others[-1]}")
    raise UserError(f"{run_dir} has no readable checkpoint in checkpoints/")
