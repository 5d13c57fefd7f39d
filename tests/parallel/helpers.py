"""Runs a function on several CPU ranks. They are forked from one server, so only the first call waits for imports."""

import multiprocessing
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

TIMEOUT = 600


def forking_context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["k3lab.runs", "torch._dynamo", "matplotlib.figure", "pytest"])
    return context


def run_ranks(ranks, function, *args):
    """What `function(*args)`, a module's own function, returns on each rank of a new gloo group."""
    with tempfile.TemporaryDirectory() as scratch:
        # CUDA does not survive a fork, and an import in the server may have started it.
        context = multiprocessing.get_context("spawn") if torch.cuda.is_available() else forking_context()
        folder = Path(scratch)
        processes = [
            context.Process(target=_be_rank, args=(rank, ranks, folder, function, args)) for rank in range(ranks)
        ]
        try:
            for process in processes:
                process.start()
            _wait_for_all_or_a_failure(processes)
            errors = [f"rank {file.stem}: {file.read_text()}" for file in sorted(folder.glob("*.error"))]
            statuses = [process.exitcode for process in processes]
            assert statuses == [0] * ranks, "\n".join([f"the ranks' statuses are {statuses}", *errors])
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
                    process.join()
        return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(ranks)]


def _wait_for_all_or_a_failure(processes):
    deadline = time.monotonic() + TIMEOUT
    while running := [process.sentinel for process in processes if process.exitcode is None]:
        if any(process.exitcode for process in processes) or not wait(running, deadline - time.monotonic()):
            return


def _be_rank(rank, ranks, folder, function, args):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    store = dist.FileStore(str(folder / "store"), ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=TIMEOUT))
    try:
        torch.save(function(*args), folder / f"{rank}.pt")
    except BaseException:
        (folder / f"{rank}.error").write_text(traceback.format_exc())
        raise
    if dist.is_initialized():
        dist.barrier()  # A rank that left early would cut off those still reading from it.
        dist.destroy_process_group()
