"""The data module under a real Trainer, and its processes under signals."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch

from tests.datamodules.streams import datamodule, numbers, take, write

ROOT = Path(__file__).parents[2]
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


class Recorder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.register_buffer("synchronised", torch.zeros(()))
        self.trained, self.validated = [], []

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches > 0  # starts the loader early, as schedules do
        return torch.optim.SGD(self.parameters(), 0.1)

    def training_step(self, batch, batch_idx):
        self.trained.append(numbers([batch]))
        return self.weight * batch.pixel_values.mean()

    def on_validation_start(self):
        self.validated = []

    def validation_step(self, batch, batch_idx):
        self.validated += numbers([batch])


def fit(data, steps, folder, resume=None, **options):
    saver = pl.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=3, save_top_k=-1)
    schedule = {"accumulate_grad_batches": 2, "val_check_interval": 4, "check_val_every_n_epoch": None}
    trainer = pl.Trainer(max_steps=steps, callbacks=[saver], **schedule, **QUIET, **options)
    trainer.fit(module := Recorder(), datamodule=data, ckpt_path=resume, weights_only=True)
    return module


@pytest.mark.parametrize("validates", [True, False])
def test_a_trainer_resumes_after_the_last_batch_that_it_trained_on(tmp_path, validates):
    train = write(tmp_path / "train", [25, 9])
    val = train if validates else None
    whole = fit(datamodule(train, val), 8, tmp_path / "a")
    assert whole.trained == [numbers([batch]) for batch in take(datamodule(train), 16)]
    assert sorted(whole.validated) == list(range(34 * validates))
    resumed = fit(datamodule(train, val, num_workers=1), 8, tmp_path / "b", tmp_path / "a" / "step=3.ckpt")
    assert resumed.trained == whole.trained[6:]
    assert resumed.weight == whole.weight


def test_a_dead_planner_is_an_error_and_a_dropped_loader_leaves_no_process(tmp_path):
    before = set(multiprocessing.active_children())
    batches = iter(datamodule(write(tmp_path, [9]), num_workers=2).train_dataloader())
    next(batches)
    (planner,) = (child for child in set(multiprocessing.active_children()) - before if "planner" in child.name)
    planner.kill()
    with pytest.raises(RuntimeError, match="plans the batches has died"):
        list(batches)
    take(datamodule(str(tmp_path), num_workers=2), 1)
    deadline = time.monotonic() + 30
    while set(multiprocessing.active_children()) - before:
        assert time.monotonic() < deadline
        time.sleep(0.05)


def fit_on_two_ranks(folder):
    runs = {}
    for name, workers, resume in (("whole", 2, None), ("resumed", 0, f"{folder}/whole/step=3.ckpt")):
        data = datamodule(f"{folder}/train", f"{folder}/val", num_workers=workers)
        del data.data_rank
        module = fit(data, 6, f"{folder}/{name}", resume, devices=2, strategy="ddp")
        runs[name] = module.trained, module.validated
    Path(folder, f"{module.global_rank}.json").write_text(json.dumps(runs))


def read_until_told(train, workers):
    """Takes batches whenever a line arrives, as a trainer does that finishes its step after a signal."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    batches = iter(datamodule(train, num_workers=int(workers), batch_size=16).train_dataloader())
    for _ in sys.stdin:
        print(len([next(batches) for _ in range(20)]), flush=True)
    return batches  # still running when the interpreter exits


def start(*arguments):
    command = [sys.executable, "-W", "ignore", __file__, *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, start_new_session=True, **pipes)


def takes_batches(process):
    print(file=process.stdin, flush=True)
    return process.stdout.readline() == "20\n"


def running_in_group(group):
    listing = subprocess.run(["ps", "-A", "-o", "pgid=,stat="], capture_output=True, text=True, check=True).stdout
    return sum(int(pgid) == group and not state.startswith("Z") for pgid, state in map(str.split, listing.splitlines()))


@pytest.mark.parametrize(
    ("workers", "killed"),
    [(2, True), pytest.param(2, False, marks=pytest.mark.slow), pytest.param(0, False, marks=pytest.mark.slow)],
)
def test_helpers_outlast_stop_signals_but_not_the_trainer(tmp_path, workers, killed):
    write(tmp_path, [3000])
    with start("read_until_told", f"pipe:cat {tmp_path}/part-000000.tar | cat", workers) as process:
        assert takes_batches(process)
        assert running_in_group(process.pid) > workers + 1
        for number in (signal.SIGINT, signal.SIGTERM):
            os.killpg(process.pid, number)
            assert takes_batches(process)
        if killed:
            process.kill()
        process.stdin.close()
        assert process.wait(60) == (-signal.SIGKILL if killed else 0)
    deadline = time.monotonic() + 30
    while running_in_group(process.pid):
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.slow
def test_two_ranks_share_one_shard_and_each_resumes_its_own_position(tmp_path):
    write(tmp_path / "train", [200])
    write(tmp_path / "val", [3])  # one batch, so the second rank has none of its own
    with start("fit_on_two_ranks", tmp_path) as process:
        assert process.wait(300) == 0
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    trained = [number for rank in ranks for batch in rank["whole"][0] for number in batch]
    assert len(set(trained)) == len(trained) > 48
    assert sorted(number for rank in ranks for number in rank["whole"][1]) == [0, 1, 2]
    for rank in ranks:
        assert rank["resumed"][0] == rank["whole"][0][6:]


if __name__ == "__main__":
    result = globals()[sys.argv[1]](*sys.argv[2:])
