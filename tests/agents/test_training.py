"""A toy model in a real sandbox, whose history is cut after its second command."""

import json
import threading
from pathlib import Path

import pytest

from k3lab.agents.sandboxes.local import LocalSandbox
from k3lab.cli import main
from k3lab.pretrained import read_pretrained
from k3lab.rl.config import RolloutConfig
from k3lab.rl.problems import Problems
from k3lab.rl.sampler import Sampler
from k3lab.runs.metrics import read_metrics
from tests.agents.helpers import Tally, TallyWorld
from tests.rl.helpers import MODEL
from tests.rl.test_rollouts import gaps
from tests.rl.test_training import stopped_at
from tests.runs.helpers import fit

pytestmark = pytest.mark.slow

HARNESS = {"scaffolds": ["shell", str(Path(__file__).with_name("terse.yaml"))], "history": 40}
SHARED = f"""
tasks: {{tally: {{class_path: tests.agents.helpers.Tally, init_args: {json.dumps(HARNESS)}}}}}
data: {{seq_len: 256}}
rollouts: {{problems: 16, val_problems: 2, efforts: [max], max_tokens: 150, temperature: 0.5}}
trainer: {{accelerator: cpu}}
loggers: {{tensorboard: null}}
"""
COLD_START = """
model.vocab_size: 340
data.train: traces:48
data.batch_size: 2
budgets.in_advance: false
optim: {lr: 1.5e-2}
trainer.max_steps: 80
"""
RL = """
extends: [rl/expert]
data.batch_size: 3
rl: {group_size: 3, finish_share: 0.3, tau: null}
trainer.max_steps: 2
run.checkpoint_every: 1
callbacks: null
"""


@pytest.fixture(scope="module")
def cold_start(local, tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    (folder / "sft.yaml").write_text(MODEL + SHARED + COLD_START)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("K3LAB_CACHE", str(folder / "cache"))
        assert fit(folder / "sft.yaml", folder / "run") == 0
    return folder / "run"


@pytest.fixture
def sampler(cold_start):
    source = read_pretrained(cold_start)
    return Sampler(source.build(), source.tokenizer, None, RolloutConfig(temperature=0.3, max_tokens=150), seq_len=256)


@pytest.fixture
def sandboxes(monkeypatch):
    """All that are started."""
    started, start = [], LocalSandbox.__init__
    monkeypatch.setattr(LocalSandbox, "__init__", lambda self, *given: started.append(self) or start(self, *given))
    return started


def groups_of(count, size):
    problems = Problems({"tally": Tally(**HARNESS)}, RolloutConfig(efforts=("max",), problems=8, val_problems=1))
    return [problems.training_group(number, seed=0).with_members(size) for number in range(count)]


def test_training_sees_the_sampler_s_tokens_after_compaction_and_a_group_shares_its_scaffold(sampler):
    groups = list(sampler.play(groups_of(6, 3)))
    members = [member for group in groups for member in group.members]
    solved = [member for member in members if member.correct]
    assert solved
    assert all(len(member.segments) == 2 for member in solved)
    assert "Earlier turns are left out" in sampler.tokenizer.decode(solved[0].segments[1].sequence.ids)
    gap, batch = gaps(sampler, members)
    assert gap.abs().max() < 1e-3
    assert batch.loss_mask.sum() == sum(member.output_tokens for member in members)

    def opening(member):
        return tuple(member.segments[0].sequence.ids[: member.segments[0].places[0]])

    assert all(len(set(map(opening, group.members))) == 1 for group in groups)
    assert len(set(map(opening, members))) == 2


def test_sandboxes_are_paused_while_their_episodes_generate_and_a_slow_one_holds_up_no_other(sampler, monkeypatch):
    (group,), others_done, checked = groups_of(1, 4), threading.Event(), 0
    sampler.start(group)
    slow, *others = group.members
    monkeypatch.setattr(
        TallyWorld, "after_command", lambda world: (world is slow_world and not others_done.wait(60)) * ["late"]
    )
    slow_world = slow.environment.world
    while not all(member.finished for member in others):
        for _, _, member in sampler._running.values():
            checked += 1
            assert member.environment.world.sandbox.paused
        sampler.step()
    assert (slow.turns, slow.finished, checked > 100) == (1, False, True)
    others_done.set()
    sampler.pause()
    assert slow.environment.world.sandbox.paused
    list(sampler.play([group]))
    assert slow.turns == 3


def test_a_restarted_run_finds_its_sandboxes_files_and_leaves_no_sandbox(cold_start, tmp_path, sandboxes, monkeypatch):
    (recipe := tmp_path / "rl.yaml").write_text(f"{SHARED}{RL}run.init_from: {cold_start}\n")
    halting, run, pause = threading.Event(), LocalSandbox.run, Sampler.pause

    def held_up(self, command):
        """The third group's first commands last until the first step's sampling halts."""
        assert self not in sandboxes[6:9] or halting.wait(60)
        return run(self, command)

    with monkeypatch.context() as patch:
        patch.setattr(LocalSandbox, "run", held_up)
        patch.setattr(Sampler, "pause", lambda self: halting.set() or pause(self))
        assert fit(recipe, tmp_path / "whole") == 0
    assert max(row["train/sampler_gap"] for row in read_metrics(tmp_path / "whole" / "metrics.csv")) < 1e-3

    folder = stopped_at(1, tmp_path / "whole", tmp_path / "again")
    restored, unpack = [], LocalSandbox.unpack

    def noting(self, snapshot):
        unpack(self, snapshot)
        restored.append((self.read("src/a.txt"), self.read("f")))

    monkeypatch.setattr(LocalSandbox, "unpack", noting)
    assert fit(recipe, folder) == 0
    assert restored.count((b"one\ntwo\n", b"\n")) >= 3
    assert json.loads((folder / "summary.json").read_text())["rollouts/lost"] == 0
    assert all(sandbox.process.poll() is not None for sandbox in sandboxes)


def test_rollout_plays_a_k3lab_model_and_its_shards_train_one(cold_start, tmp_path):
    recipe, out = cold_start.with_name("sft.yaml"), tmp_path / "out"
    assert main(["rollout", str(recipe), f"policy={cold_start}", "split=train", f"run.dir={out}"]) == 0
    summary = json.loads((out / "summary.json").read_text())
    assert 0 < summary["reward"] < 1
    assert summary["conversations"] == 2 * 16 * summary["reward"]
    words = [f"data.train={out / 'sft'}", f"run.init_from={cold_start}", "trainer.max_steps=1"]
    assert fit(recipe, tmp_path / "more", *words) == 0
