"""Where model-written code runs."""

from k3lab.agents.sandboxes.base import (
    WORKSPACE,
    FileError,
    Limits,
    Result,
    Sandbox,
    SandboxError,
    Sandboxes,
    SandboxSpec,
    SnapshotError,
)
from k3lab.agents.sandboxes.local import LocalSandboxes

__all__ = [
    "WORKSPACE",
    "FileError",
    "Limits",
    "LocalSandboxes",
    "Result",
    "Sandbox",
    "SandboxError",
    "SandboxSpec",
    "Sandboxes",
    "SnapshotError",
]
