"""Which trials may run at once, and on which devices."""

import os
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from k3lab.sweeps.memory import Needs, host_memory

MOST_PER_GPU = 8  # Processes take turns on a card, so more of them only help while it waits for their hosts.
USABLE_MEMORY = 0.9


class Claim(NamedTuple):
    memory_bytes: float
    most_tenants: float


@dataclass
class Device:
    name: str | None  # As CUDA_VISIBLE_DEVICES spells it. None is the host.
    memory_bytes: float
    tenants: dict[str, Claim] = field(default_factory=dict)  # By trial.


@dataclass
class Pool:
    gpus: list[Device]
    host: Device
    cores: int
    per_device: int | None = None  # The user's word, which replaces the limits of memory and cores.

    @staticmethod
    def visible(use_gpus: bool, per_device: int | None) -> "Pool":
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        count = torch.cuda.device_count() if use_gpus else 0
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = [name.strip() for name in listed.split(",")] if listed else [str(index) for index in range(count)]
        gpus = [Device(names[index], torch.cuda.get_device_properties(index).total_memory) for index in range(count)]
        return Pool(gpus, Device(None, host_memory()), cores, per_device)

    @property
    def devices(self) -> list[Device]:
        return self.gpus or [self.host]

    @property
    def has_gpus(self) -> bool:
        return bool(self.gpus)

    @property
    def most_at_once(self) -> int:
        if self.per_device:
            return self.per_device * len(self.devices)
        return (
            max(len(self.devices), min(self.cores, MOST_PER_GPU * len(self.devices))) if self.has_gpus else self.cores
        )

    def take(self, trial: str, needs: Needs, ranks: int = 1) -> list[Device] | None:
        """The emptiest devices with room, or None if the trial must wait. What is idle takes anything."""
        on_host = Claim(ranks * needs.on_host(self.has_gpus), needs.most_on_host)
        if len(self.host.tenants) >= self.most_at_once or not self._has_room(self.host, on_host):
            return None
        # Ranks that take turns with other processes would keep each other waiting.
        on_gpu = Claim(needs.on_device, needs.most_on_gpu if ranks == 1 else 1)
        places = self.per_device or MOST_PER_GPU
        free = [gpu for gpu in self.gpus if len(gpu.tenants) < places and self._has_room(gpu, on_gpu)]
        if self.has_gpus and len(free) < ranks:
            return None
        taken = sorted(free, key=lambda gpu: len(gpu.tenants))[:ranks]
        self.host.tenants[trial] = on_host
        for gpu in taken:
            gpu.tenants[trial] = on_gpu
        return taken or [self.host]

    def release(self, trial: str) -> None:
        for device in (self.host, *self.gpus):
            device.tenants.pop(trial, None)

    def _has_room(self, device: Device, claim: Claim) -> bool:
        claims = [claim, *device.tenants.values()]
        if len(claims) > min(one.most_tenants for one in claims):
            return False
        fits = sum(one.memory_bytes for one in claims) <= USABLE_MEMORY * device.memory_bytes
        return fits or not device.tenants or bool(self.per_device)
