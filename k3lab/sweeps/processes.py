"""Each trial is `python -m k3lab fit TRIAL.yaml` in a process of its own, without the wait for imports.

A server imports torch and Lightning once and forks every trial. It never touches CUDA, which does not survive a fork.
"""

import multiprocessing
import os
import runpy
import signal
import sys
import threading
from collections.abc import Mapping
from multiprocessing import forkserver
from pathlib import Path

PRELOADED = ["k3lab.runs", "k3lab.callbacks", "torch._dynamo", "matplotlib.backends.backend_agg"]
# Lightning would take a trial that inherited these for one rank of a larger job, and two trials would meet at one port.
_RANK_VARIABLES = (
    *("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("TORCHELASTIC_RUN_ID", "SLURM_NTASKS", "SLURM_NTASKS_PER_NODE", "SLURM_PROCID"),
)
_CAN_FORK = sys.platform == "linux"  # macOS's system libraries do not survive one either


def start_server() -> None:
    """Returns at once. Called before this process imports torch, the two imports overlap."""
    if _CAN_FORK:
        # With this, a library that asks for GPUs as it is imported does not start the CUDA driver.
        os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
        forkserver.set_forkserver_preload(PRELOADED)
        forkserver.ensure_running()


def trial_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _RANK_VARIABLES}


def start_trial(recipe: Path, log: Path, variables: Mapping[str, str]) -> multiprocessing.process.BaseProcess:
    start_server()
    kind = (
        multiprocessing.get_context("forkserver").Process if _CAN_FORK else multiprocessing.get_context("spawn").Process
    )
    process = kind(target=_be_trial, args=(recipe, log, trial_environment() | dict(variables)))
    process.start()
    return process


def _be_trial(recipe: Path, log: Path, environment: dict[str, str]) -> None:
    os.setpgid(0, 0)  # Ctrl-C reaches the sweep alone, which passes it on
    os.environ.clear()
    os.environ.update(environment)
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    multiprocessing.set_start_method(None, force=True)  # the loader's workers start as they do under `fit`
    threading.Thread(target=_stop_with_the_sweep, daemon=True).start()

    import rich
    import torch

    if torch.cuda._is_in_bad_fork():
        print("A library started CUDA as it was imported, so this trial starts a fresh interpreter.", flush=True)
        os.execv(sys.executable, [sys.executable, "-m", "k3lab", "fit", str(recipe)])
    rich.reconfigure()  # the server's console may have been a terminal
    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    # As the main module, because Lightning starts a trial's further ranks by running that command line again.
    sys.argv[1:] = ["fit", str(recipe)]
    runpy.run_module("k3lab", run_name="__main__", alter_sys=True)


def _stop_with_the_sweep() -> None:
    """If the sweep is killed, its trials save and leave."""
    if sweep := multiprocessing.parent_process():
        sweep.join()
        os.kill(os.getpid(), signal.SIGTERM)
