"""Which trials may run at once, and on which devices."""

import os
from dataclasses import dataclass, field

import torch

MOST_PER_GPU = 8  # Processes take turns on a card, so more of them only help while it waits for their hosts.
USABLE_MEMORY = 0.9
# The estimate of a trial's memory is rough, and leaves out its libraries and the allocator's slack.
MEMORY_MARGIN = 1.5
PROCESS_BYTES = 1 << 30


@dataclass
class Device:
    name: str | None  # As CUDA_VISIBLE_DEVICES spells it. None is the host.
    memory_bytes: float
    tenants: dict[str, float] = field(default_factory=dict)  # The bytes set aside for each trial.


@dataclass
class Pool:
    devices: list[Device]
    cores: int
    per_device: int | None = None  # The user's word, which replaces the limits of memory and cores.

    @staticmethod
    def visible(use_gpus: bool, per_device: int | None) -> "Pool":
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        count = torch.cuda.device_count() if use_gpus else 0
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = [name.strip() for name in listed.split(",")] if listed else [str(index) for index in range(count)]
        gpus = [Device(names[index], torch.cuda.get_device_properties(index).total_memory) for index in range(count)]
        host = Device(None, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        return Pool(gpus or [host], cores, per_device)

    @property
    def has_gpus(self) -> bool:
        return self.devices[0].name is not None

    @property
    def most_at_once(self) -> int:
        if self.per_device:
            return self.per_device * len(self.devices)
        return (
            max(len(self.devices), min(self.cores, MOST_PER_GPU * len(self.devices))) if self.has_gpus else self.cores
        )

    def take(self, trial: str, memory_bytes: float, count: int = 1) -> list[Device] | None:
        """The emptiest devices with room, or None if the trial must wait. An idle device takes anything."""
        needed = MEMORY_MARGIN * memory_bytes + PROCESS_BYTES
        if len({name for device in self.devices for name in device.tenants}) >= self.most_at_once:
            return None
        if not self.has_gpus:  # its ranks all run on the host
            needed, count = needed * count, 1
        elif count > 1:  # ranks that take turns with other processes would keep each other waiting
            needed = float("inf")
        free = sorted((device for device in self.devices if self._fits(device, needed)), key=lambda d: len(d.tenants))
        if len(free) < count:
            return None
        for device in free[:count]:
            device.tenants[trial] = needed
        return free[:count]

    def release(self, trial: str) -> None:
        for device in self.devices:
            device.tenants.pop(trial, None)

    def _fits(self, device: Device, needed: float) -> bool:
        if not device.tenants:
            return True
        total = needed + sum(device.tenants.values())
        if self.per_device:
            return len(device.tenants) < self.per_device and total < float("inf")
        has_place = not self.has_gpus or len(device.tenants) < MOST_PER_GPU
        return has_place and total <= USABLE_MEMORY * device.memory_bytes
