import importlib.util
import os
import subprocess
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from k3lab.checkpoints import checkpoints_in
from k3lab.config.recipe import load_recipe
from k3lab.runs.metrics import read_metrics
from k3lab.runs.resume import forbidden_changes
from tests.runs.helpers import ROOT, arguments, assert_same_run, callback, fit, snapshot, steps_saved, weights


def crash(recipe, folder, step, *words):
    with pytest.raises(ConnectionAbortedError):
        fit(recipe, folder, callback("Crash", step=step), *words)


def test_a_crashed_run_continues_as_if_it_had_not(recipe, folder, reference, capsys):
    tensorboard = "loggers.tensorboard.class_path=lightning.pytorch.loggers.TensorBoardLogger"
    crash(recipe, folder, 6, tensorboard)
    assert [row["step"] for row in read_metrics(folder / "metrics.csv")] == [1, 2, 3, 4, 5]
    # TensorBoard orders its files by the second in their names.
    (events,) = (folder / "tensorboard").glob("events.*")
    events.rename(events.with_name("events.out.tfevents.0"))

    assert fit(recipe, folder, tensorboard, "data.num_workers=1") == 0
    assert "from step 3 of 6" in capsys.readouterr().out
    assert_same_run(folder, reference)
    logged = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.step for event in logged] == [1, 2, 3, 4, 5, 6]


def test_a_run_killed_after_its_last_checkpoint_only_writes_its_summary(recipe, finished, reference):
    (finished / "summary.json").unlink()
    assert fit(recipe, finished) == 0
    assert_same_run(finished, reference)
    assert (finished / "summary.json").read_text().count("attn_res") == 1


def flip_a_bit(content):
    middle = content.index(b"data/0") + 200
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.mark.parametrize("spoil", [flip_a_bit, lambda content: content[:-1000]], ids=["bit", "cut"])
def test_a_damaged_checkpoint_falls_back_on_the_one_before(recipe, finished, reference, capsys, spoil):
    newest = checkpoints_in(finished)[0]
    newest.write_bytes(spoil(newest.read_bytes()))

    assert fit(recipe, finished) == 0
    out = capsys.readouterr().out
    assert f"{newest} is damaged" in out and "from step 3 of 6" in out
    assert newest.with_suffix(".damaged").exists()
    assert_same_run(finished, reference)


def test_a_run_with_no_good_checkpoint_is_not_written_over(recipe, finished, capsys):
    for file in checkpoints_in(finished):
        file.write_bytes(b"")
    before = snapshot(finished)
    assert fit(recipe, finished) == 2
    assert "no good checkpoint" in capsys.readouterr().err
    assert snapshot(finished) == before


def test_other_settings_are_refused_and_listed(recipe, finished, capsys):
    before = snapshot(finished)
    assert fit(recipe, finished, "optim.lr=0.5", "data.batch_size=3", "trainer.max_steps=5", "data.num_workers=2") == 2
    listed = [line.strip() for line in capsys.readouterr().err.splitlines()[1:-1]]
    assert sorted(listed) == [
        "data.batch_size: was 2, now 3",
        "optim.lr: was 0.003, now 0.5",
        "trainer.max_steps: was 6, now 5",
    ]
    assert snapshot(finished) == before


def test_editing_the_folders_own_recipe_is_a_difference_too(finished, capsys):
    own = finished / "recipe.yaml"
    own.write_text(own.read_text().replace("lr: 0.003", "lr: 0.5"))
    assert fit(own, finished) == 2
    assert "optim.lr: was 0.003, now 0.5" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("override", "allowed"),
    [
        ("trainer.devices=2", True),
        ("trainer.accumulate_grad_batches=1", True),
        ("callbacks.lr=lightning.pytorch.callbacks.LearningRateMonitor", True),
        ("run.keep_checkpoints=1", True),
        ("trainer.max_steps=7", True),
        ("trainer.accumulate_grad_batches=2", False),
        ("run.seed=1", False),
        ("data.train.long.weight=3", False),
        ("data.val=null", False),
        ("model.attn_res_num_blocks=null", False),
    ],
)
def test_only_the_way_a_run_is_hosted_and_watched_may_change(recipe, override, allowed):
    assert (forbidden_changes(load_recipe(recipe), load_recipe(recipe, [override])) == []) == allowed


@pytest.mark.parametrize(
    ("setting", "allowed"),
    [("timeout=5", True), ("judge.url=http://there", True), ("judge.model=other", False), ("judge.sigma=3", False)],
)
def test_a_judge_may_move_and_be_given_more_time(recipe, setting, allowed):
    task = "{class_path: k3lab.rl.tasks.JsonlTask, init_args: {train: a, judge: {url: 'http://here', model: one}}}"
    old, new = (load_recipe(recipe, [f"tasks.own={task}", *more]) for more in ([], [f"tasks.own.init_args.{setting}"]))
    assert (forbidden_changes(old, new) == []) == allowed


@pytest.mark.parametrize(
    ("folder", "source", "allowed"),
    [("new/b", "new/a", True), ("new/b", "old/a", True), ("new/b", "new/c", False), ("old/b", "new/a", False)],
)
def test_a_run_may_move_with_the_model_beside_it(recipe, folder, source, allowed):
    old = load_recipe(recipe, ["run.dir=old/b", "run.init_from=old/a"])
    new = load_recipe(recipe, [f"run.dir={folder}", f"run.init_from={source}"])
    assert forbidden_changes(old, new) == ([] if allowed else [f'run.init_from: was "old/a", now "{source}"'])


def test_more_steps_continue_the_run_and_explain_the_schedule(recipe, finished, reference, capsys):
    assert fit(recipe, finished, "trainer.max_steps=8") == 0
    rows = read_metrics(finished / "metrics.csv")
    explanation = capsys.readouterr().out
    assert "max_steps rose from 6 to 8" in explanation
    assert f"from {rows[5]['train/lr']:.3g} to {rows[6]['train/lr']:.3g}" in explanation
    assert rows[:6] == read_metrics(reference / "metrics.csv")
    assert [row["step"] for row in rows[6:]] == [7, 8]
    assert steps_saved(finished) == [3, 6, 8]


def test_a_run_that_its_time_limit_ended_continues_without_it(recipe, folder, reference, capsys):
    for _ in range(2):
        assert fit(recipe, folder, "trainer.max_time={microseconds: 1}") == 0
    assert "without the time limit" in capsys.readouterr().out
    assert steps_saved(folder) == [1]
    assert fit(recipe, folder) == 0
    torch.testing.assert_close(weights(folder), weights(reference), rtol=0, atol=0)


def test_a_run_that_never_saved_gives_way_to_new_settings(recipe, folder):
    crash(recipe, folder, 1)
    assert fit(recipe, folder, "data.batch_size=1", "trainer.max_steps=1") == 0
    assert steps_saved(folder) == [1]


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("wandb"), reason="needs the wandb extra")
def test_weights_and_biases_keeps_its_run(recipe, folder, tmp_path):
    logger = "loggers.wandb={class_path: lightning.pytorch.loggers.WandbLogger, init_args: {offline: true}}"
    private = {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "CACHE", "DATA")}
    environment = os.environ | private | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    for steps in (1, 2):
        command = [sys.executable, "-m", "k3lab", *arguments(recipe, folder, logger, f"trainer.max_steps={steps}")]
        subprocess.run(command, cwd=ROOT, env=environment, check=True)
    files = [file.name for file in folder.glob("wandb/offline-run-*/*.wandb")]
    assert files == [f"run-{(folder / 'wandb_id').read_text()}.wandb"] * 2


def test_a_run_out_of_memory_continues_with_the_setting_that_it_names(recipe, folder, tmp_path, capsys):
    assert fit(recipe, folder, callback("RunOutOfMemory", step=5)) == 1
    error = capsys.readouterr().err
    assert "Stopped: CUDA out of memory. GPU 0 has 8 GiB. The last good checkpoint" in error
    assert "run.activation_checkpointing=true" in error
    assert fit(recipe, folder, "run.activation_checkpointing=true") == 0
    assert fit(recipe, tmp_path / "whole") == 0
    assert_same_run(folder, tmp_path / "whole")
