"""Makes one rank's bad data end the stream on every rank, so that none is left waiting in a collective."""

from collections.abc import Generator, Iterator
from contextlib import closing

import torch
import torch.distributed as dist

from k3lab.datamodules.batch import Batch
from k3lab.datamodules.errors import DataError


class DataErrorOnEveryRank(DataError):
    """All ranks raise it at the same batch."""


def failing_together(batches: Generator[Batch, None, None], group: dist.ProcessGroup) -> Iterator[Batch]:
    """The same batches. The ranks must have equally many and take them in step, as they do under a Trainer."""
    with closing(batches):
        while True:
            batch, problem = None, None
            try:
                batch = next(batches, None)
            except DataError as error:
                problem = str(error)
            with torch.inference_mode(False):  # Gloo writes its results from a thread outside inference mode.
                failures = torch.tensor(int(problem is not None))
                dist.all_reduce(failures, group=group)
                if failures:
                    problems = [problem] * dist.get_world_size()
                    dist.all_gather_object(problems, problem, group=group)
                    raise DataErrorOnEveryRank(next(filter(None, problems)))
            if batch is None:
                return
            yield batch
