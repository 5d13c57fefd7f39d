"""Runs a planner and builds its batches, in this process or in workers, and keeps count of bad samples."""

import logging
import pickle
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from k3lab.datamodules.batch import Batch
from k3lab.datamodules.collate import collate
from k3lab.datamodules.errors import DataError
from k3lab.datamodules.planning import ROUND_ROWS, Plan, Planner
from k3lab.datamodules.signals import Lifeline, stop_signals_blocked
from k3lab.datamodules.tally import Tally

log = logging.getLogger(__name__)

MAX_WARNINGS = 100
Plans = Callable[[], Generator[Plan, None, None]]


@dataclass
class Delivery:
    """A batch with the bookkeeping of its plan."""

    batch: Batch
    tallies: dict[str, Tally]
    reports: list[str]
    failures: list[tuple[str, str]]
    position: dict[str, Any] | None

    def pin_memory(self) -> "Delivery":
        self.batch = self.batch.pin_memory()
        return self


def deliver(planner: Planner, plans: Plans, pin_memory: bool) -> Generator[Delivery, None, None]:
    """The batches of `plans()` in order. With workers, one more process plans while they decode."""
    builder, config = _Builder(planner), planner.config
    if config.num_workers == 0:
        with closing(plans()) as planned:
            yield from map(builder.build, planned)
        return

    lifeline = Lifeline()
    # Without a generator of its own, a DataLoader draws a seed from the global one, and resuming would shift that.
    shared: dict[str, Any] = {
        "batch_size": None,
        "collate_fn": _unchanged,
        "worker_init_fn": lifeline,
        "generator": torch.Generator(),
    }
    ahead = 2 + 2 * ROUND_ROWS // config.batch_size  # plans come in bursts of a round
    try:
        with stop_signals_blocked():
            sealed = iter(DataLoader(_SealedPlans(plans), num_workers=1, prefetch_factor=ahead, **shared))
            built = iter(
                DataLoader(builder, sampler=sealed, num_workers=config.num_workers, pin_memory=pin_memory, **shared)
            )
        for delivery in built:
            if isinstance(delivery, DataError):
                raise delivery
            yield delivery
    finally:
        sealed = built = None  # type: ignore[assignment]  # dropping a DataLoader's iterator stops its workers
        lifeline.cut()


def _unchanged(value: Any) -> Any:
    return value


class _SealedPlans(IterableDataset):
    """Plans as bytes, which the trainer's process passes on to a worker without unpacking them.

    A DataError travels as a value: raised in a worker, it would arrive with a traceback in its message.
    """

    def __init__(self, plans: Plans) -> None:
        self._plans = plans

    def __iter__(self) -> Iterator[bytes | DataError]:
        try:
            yield from map(pickle.dumps, self._plans())
        except DataError as error:
            yield error


class _Builder(Dataset):
    def __init__(self, planner: Planner) -> None:
        self._encoder, self._config = planner.encoder, planner.config

    def build(self, plan: Plan) -> Delivery:
        batch, failures = collate(plan.rows, self._encoder, self._config.batch_size, self._config.seq_len)
        batch.source = plan.source
        return Delivery(batch, plan.tallies, plan.reports, failures, plan.position)

    def __getitem__(self, sealed: bytes | DataError) -> Delivery | DataError:
        return sealed if isinstance(sealed, DataError) else self.build(pickle.loads(sealed))


class Ledger:
    """Adds the pictures that failed to decode to the planner's count of bad samples, and names each once."""

    def __init__(self, max_bad_share: float, warned: set[str], failures: dict[str, int] | None = None) -> None:
        self.failures = dict(failures or {})
        self._max_bad_share, self._warned = max_bad_share, warned

    def enter(self, delivery: Delivery) -> dict[str, Tally]:
        """Each source's counts so far. Raises DataError once too many samples were bad."""
        tallies = {name: Tally(**vars(tally)) for name, tally in delivery.tallies.items()}
        for name, tally in tallies.items():
            tally.skipped += self.failures.get(name, 0)
        for name, report in delivery.failures:
            self.failures[name] = self.failures.get(name, 0) + 1
            tallies[name].skip(report)
        for report in [*delivery.reports, *(report for _, report in delivery.failures)]:
            self._warn(report)
        for name, tally in tallies.items():
            tally.judge(name, self._max_bad_share)
        return tallies

    def _warn(self, report: str) -> None:
        if report not in self._warned and len(self._warned) < MAX_WARNINGS:
            self._warned.add(report)
            log.warning("Skipped %s", report)
            if len(self._warned) == MAX_WARNINGS:
                log.warning("Further skipped samples are only counted; `k3lab data check` names them all.")
