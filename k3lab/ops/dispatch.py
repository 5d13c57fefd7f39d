"""The one place that decides whether an operation runs as Triton kernels or as PyTorch, and remembers why."""

import importlib.util
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch

Kernels = Literal["auto", "torch", "triton"]

log = logging.getLogger(__name__)


class KernelError(ValueError):
    """Triton kernels were demanded and cannot run."""


@dataclass(frozen=True)
class Path:
    """Which implementation of an operation ran, and why."""

    backend: Literal["triton", "torch"]
    reason: str


_requested: Kernels = "auto"
_taken: dict[str, list[Path]] = {}


@contextmanager
def use_kernels(kernels: Kernels) -> Iterator[None]:
    """Within the block, run PyTorch everywhere ("torch") or fail where Triton cannot run ("triton")."""
    global _requested
    previous, _requested = _requested, kernels
    try:
        yield
    finally:
        _requested = previous


def requested_kernels() -> Kernels:
    return _requested


def paths_taken() -> dict[str, list[Path]]:
    """Every path that each operation has taken in this process, in order of first use."""
    return {operation: list(paths) for operation, paths in _taken.items()}


def use_triton(operation: str, x: torch.Tensor, unsupported: str | None = None) -> bool:
    """Whether `operation` runs its kernels on `x`. `unsupported` says why they cannot take these shapes or settings."""
    if _requested == "torch":
        path = Path("torch", "requested")
    elif obstacle := _device_obstacle(x.device, _requested) or _dtype_obstacle(x.dtype) or unsupported:
        if _requested == "triton":
            raise KernelError(f"{operation} cannot use its Triton kernels: {obstacle}")
        path = Path("torch", obstacle)
    else:
        path = Path("triton", "CUDA" if x.is_cuda else "interpreter")

    known = _taken.setdefault(operation, [])
    if path not in known:
        known.append(path)
        level = logging.WARNING if x.is_cuda and path.backend == "torch" and _requested == "auto" else logging.DEBUG
        log.log(level, "%s runs on %s: %s", operation, path.backend, path.reason)
    return path.backend == "triton"


@cache
def _device_obstacle(device: torch.device, requested: Kernels) -> str | None:
    interpreted = requested == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    if device.type != "cuda" and not interpreted:
        return f"the device is {device.type}"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return "the GPU is older than Ampere"
    return None


def _dtype_obstacle(dtype: torch.dtype) -> str | None:
    return "float64 has no kernels" if dtype == torch.float64 else None
