"""The memory that a trial needs, and what the host has to give."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from k3lab.config.schema import Recipe
from k3lab.runs.costs import Costs

# The estimate of a trial's tensors is rough, and leaves out its libraries and the allocator's slack.
MARGIN = 1.5
PROCESS_BYTES = 1 << 30
CUDA_HOST_BYTES = 2 << 30  # What the driver, CUDA's libraries and Triton's compiler add to a process.
WORKER_BYTES = 1 << 28  # A loader's worker is forked, and shares most of its pages.


@dataclass(frozen=True)
class Needs:
    """Of each of a trial's ranks, in bytes."""

    tensors: float  # On its device.
    beside: float = 0  # On the host, whatever the device.
    most_on_gpu: float = math.inf  # Trials that may run there at once, with this one. Set once it has run out.
    most_on_host: float = math.inf

    @classmethod
    def of(cls, recipe: Recipe, costs: Costs) -> Self:
        """A teacher counts as being of the student's size."""
        parts, teachers = costs.memory_bytes, len(recipe.rl.teachers) if recipe.rl else 0
        checkpoint = parts["weights"] + parts["optimizer"]
        workers = WORKER_BYTES * recipe.data.num_workers
        return cls(sum(parts.values()), checkpoint + teachers * parts["weights"] + workers)

    @property
    def on_device(self) -> float:
        return MARGIN * self.tensors + PROCESS_BYTES

    def on_host(self, has_gpu: bool) -> float:
        return self.beside + (PROCESS_BYTES + CUDA_HOST_BYTES if has_gpu else self.on_device)


def host_memory(root: Path = Path("/")) -> int:
    """What other programs have left, within the limits of a container or a Slurm job."""
    return min([_available(root / "proc/meminfo"), *_cgroup_limits(root)])


def _available(meminfo: Path) -> int:
    for line in _lines(meminfo):
        if line.startswith("MemAvailable:"):
            return int(line.split()[1]) * 1024
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _cgroup_limits(root: Path) -> Iterator[int]:
    """Of this process's group and of each one above it, in either version of cgroups."""
    places = {"": ("", "memory.max"), "memory": ("memory", "memory.limit_in_bytes")}
    for line in _lines(root / "proc/self/cgroup"):
        _, controller, path = line.split(":", 2)
        if controller in places:
            mount, name = places[controller]
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                yield from map(int, filter(str.isdecimal, _lines(root / "sys/fs/cgroup" / mount / group / name)))


def _lines(path: Path) -> list[str]:
    """Empty on a system that has no such file, or hides it."""
    try:
        return path.read_text().splitlines()
    except OSError:
        return []
