"""Makes one rank's bad data end the stream on every rank, so that none is left waiting in a collective."""

from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

import torch
import torch.distributed as dist

from k3lab.datamodules.batch import Batch
from k3lab.datamodules.errors import DataError


class DataErrorOnEveryRank(DataError):
    """All ranks raise it at the same batch."""


def failing_together(batches: Generator[Batch, None, None]) -> Iterator[Batch]:
    """The same endless batches. The ranks must take them in step, as they do under a Trainer."""
    group: Any = dist.new_group(backend="gloo")  # on the CPU, so that agreeing never waits for a GPU
    with closing(batches):
        while True:
            batch, problem = None, None
            try:
                batch = next(batches)
            except DataError as error:
                problem = str(error)
            failures = torch.tensor(int(batch is None))
            dist.all_reduce(failures, group=group)
            if batch is None or failures:
                problems = [problem] * dist.get_world_size()
                dist.all_gather_object(problems, problem, group=group)
                raise DataErrorOnEveryRank(next(filter(None, problems)))
            yield batch
