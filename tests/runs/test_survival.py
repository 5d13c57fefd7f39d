"""Runs in processes of their own, which get signals, lose their disk and are killed."""

import os
import random
import signal
import subprocess
import sys
import time

import pytest
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from k3lab.datamodules.shards import ShardWriter
from k3lab.runs.metrics import read_metrics
from tests.runs.helpers import NOISY, ROOT, arguments, assert_same_run, callback, finish, fit, steps_saved

ACCUMULATE = "trainer.accumulate_grad_batches=3"


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_signal_to_the_whole_group_saves_at_the_next_optimizer_step(start, folder, name):
    job = start(folder, ACCUMULATE, "data.num_workers=1", callback("Signal", name=name, batch=3, group=True))
    assert job.wait() == [128 + signal.Signals[name]]
    assert steps_saved(folder) == [2]
    assert [row["step"] for row in read_metrics(folder / "metrics.csv")] == [1, 2]
    assert f"Stopped by {name} after step 2" in job.log.read_text()
    assert "Traceback" not in job.log.read_text()


def test_two_ranks_stop_together_and_each_continues_with_its_own_batches(start, folder, tmp_path):
    words = [ACCUMULATE, NOISY, "trainer.max_steps=4", callback("RecordBatches")]
    whole = tmp_path / "whole"
    finish(start(whole, *words, ranks=2))

    job = start(folder, *words, callback("Signal", name="SIGTERM", batch=4, rank=1), ranks=2)
    assert job.wait() == [143, 143]
    assert steps_saved(folder) == [2]
    assert job.log.read_text().count("Stopped by SIGTERM") == 1
    finish(start(folder, *words, ranks=2))

    assert_same_run(folder, whole)
    first, second = ((folder / f"batches-{rank}.txt").read_text() for rank in range(2))
    assert [first, second] == [(whole / f"batches-{rank}.txt").read_text() for rank in range(2)]
    for ours, theirs in zip(first.splitlines(), second.splitlines(), strict=True):
        (_, our_draw, our_tokens), (_, their_draw, their_tokens) = ours.split(" ", 2), theirs.split(" ", 2)
        assert our_draw != their_draw and our_tokens != their_tokens


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_run_killed_at_random_moments_ends_with_the_same_weights(start, folder, tmp_path, ranks):
    words = [NOISY, "trainer.max_steps=24", "trainer.accumulate_grad_batches=2", "run.checkpoint_every=1"]
    whole = tmp_path / "whole"
    finish(start(whole, *words, ranks=ranks))

    moments, resumed_from = random.Random(ranks), set()
    for attempt in range(6):
        job = start(folder, *words, ranks=ranks)
        target = max(steps_saved(folder), default=0) + moments.randint(1, 2)
        if attempt == 0:
            job.wait_for((folder / "recipe.yaml").exists)
        else:
            job.wait_for(lambda: max(steps_saved(folder), default=0) >= min(target, 24))  # noqa: B023
        if attempt % 2:  # in the middle of a save
            job.wait_for(lambda: any(folder.glob("checkpoints/.*.partial")) or (folder / "summary.json").exists())
        else:
            time.sleep(moments.uniform(0, 0.05))
        job.kill()
        resumed_from.add(max(steps_saved(folder), default=0))
    finish(start(folder, *words, ranks=ranks))

    assert len(resumed_from) > 2
    assert_same_run(folder, whole)
    assert not list(folder.rglob("*.partial"))


@pytest.mark.parametrize(
    ("ranks", "shard"), [(1, 1), *(pytest.param(2, shard, marks=pytest.mark.slow) for shard in (1, 2))]
)
def test_a_full_disk_keeps_the_last_good_checkpoint(start, folder, ranks, shard):
    words = ["run.checkpoint_every=2", "run.keep_checkpoints=1", f"parallel.shard={shard}"]
    job = start(folder, *words, callback("FillDisk", first=3, last=6), ranks=ranks)
    assert job.wait() == [1] * ranks

    warning, error = (line for line in job.log.read_text().splitlines() if "Could not save" in line)
    assert "step-000000004" in warning and "Training goes on" in warning
    assert f"The last good checkpoint is {folder}/checkpoints/step-000000002.ckpt" in error
    assert [file.name for file in (folder / "checkpoints").iterdir()] == ["step-000000002.ckpt"]
    finish(start(folder, *words, ranks=ranks))
    assert steps_saved(folder) == [6]


def test_a_disk_too_full_for_the_logs_stops_the_run_without_a_traceback(start, folder):
    tensorboard = "loggers.tensorboard.class_path=lightning.pytorch.loggers.TensorBoardLogger"
    job = start(
        folder,
        tensorboard,
        "trainer.max_steps=99",
        "run.checkpoint_every=3",
        callback("FillDisk", first=4, last=99, size=3000),
    )
    assert job.wait() == [1]
    assert "Traceback" not in job.log.read_text()
    assert job.log.read_text().rstrip().endswith("step-000000003.ckpt. Make room, then run the same command.")


@pytest.mark.parametrize("split", ["train", "val"])
def test_bad_data_on_one_rank_stops_both_with_one_message(start, folder, tmp_path, split):
    with ShardWriter(tmp_path, "uneven") as writer:
        for index in range(2000):  # The ranks take turns, so rank 1 gets all the empty ones.
            writer.write(f"{index}", {"txt": b"" if index > 600 and index % 2 else b"red fish near the tree"})
    words = ["trainer.max_steps=500", "data.val=null"] if split == "train" else []
    job = start(folder, f"data.{split}={writer.paths[0]}", *words, ranks=2)
    assert job.wait() == [2, 2]
    assert job.log.read_text().count("which is more than data.max_bad_share") == 1
    assert "Traceback" not in job.log.read_text()


@pytest.mark.slow
def test_a_rank_that_is_stuck_where_nothing_tells_it_still_leaves_when_another_dies(start, folder):
    job = start(folder, callback("Wait"), ranks=2)
    job.wait_for(lambda: job.log.read_text().count("waiting") == 2)
    job.processes[1].kill()
    job.processes[0].join(100)
    assert job.processes[0].exitcode == 1
    assert "another rank has failed or cannot be reached. There is no checkpoint yet." in job.log.read_text()


def test_two_runs_cannot_share_a_folder(start, recipe, folder, capsys):
    job = start(folder, "data.num_workers=1", callback("Wait"))
    job.wait_for(lambda: "waiting" in job.log.read_text())
    for words in ([], ["--restart"]):
        assert fit(recipe, folder, *words) == 2
        assert f"in use by another run (process {job.processes[0].pid} " in capsys.readouterr().err
    job.kill()
    assert fit(recipe, folder, "trainer.max_steps=1") == 0


def test_ranks_share_one_timestamped_folder(start, tmp_path):
    finish(start(tmp_path / "runs" / "${now:%H%M%S%f}", "trainer.max_steps=1", callback("RecordBatches"), ranks=2))
    (folder,) = (tmp_path / "runs").iterdir()
    assert sorted(file.name for file in folder.glob("batches-*")) == ["batches-0.txt", "batches-1.txt"]


def test_a_run_moves_to_another_number_of_devices(start, finished):
    finish(start(finished, "trainer.max_steps=7", ranks=2))
    assert steps_saved(finished) == [3, 6, 7]


@pytest.mark.slow
def test_lightnings_launcher_and_torchrun_continue_each_others_runs(start, recipe, folder, tmp_path):
    finish(start(tmp_path / "whole", ranks=2))
    options = {"cwd": ROOT, "env": os.environ | {"OMP_NUM_THREADS": "1"}, "capture_output": True, "text": True}

    words = arguments(recipe, folder, "trainer.devices=2", callback("Signal", name="SIGTERM", batch=1))
    stopped = subprocess.run([sys.executable, "-m", "k3lab", *words], **options)
    assert stopped.returncode == 143, stopped.stderr
    assert stopped.stdout.count("tokenizer") == 1
    assert steps_saved(folder) == [2]

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    resumed = subprocess.run(
        [*torchrun, f"--master-port={find_free_network_port()}", "-m", "k3lab", *arguments(recipe, folder)], **options
    )
    assert resumed.returncode == 0, resumed.stderr
    assert_same_run(folder, tmp_path / "whole")


@pytest.mark.slow
def test_the_other_ranks_do_not_outlive_a_killed_rank_zero(recipe, folder):
    command = [sys.executable, "-m", "k3lab", *arguments(recipe, folder, "trainer.devices=2", callback("Wait"))]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as rank_zero:
        assert any("waiting" in line for line in rank_zero.stdout)
        rank_zero.kill()
        # The pipe closes once rank 1, which shares it and would otherwise sleep for minutes, has gone too.
        rank_zero.communicate(timeout=60)
