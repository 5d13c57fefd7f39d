import json

import pytest

from k3lab.cli import main
from k3lab.config.recipe import load_recipe
from k3lab.model import K3


def test_kimi_k3_is_counted_without_data_or_memory(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["inspect", "pretrain/k3", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["parameters"], report["active_parameters"]) == (2_779_484_476_000, 104_189_612_640)
    assert not list(tmp_path.iterdir())


def test_memory_follows_what_is_trained(capsys):
    model = K3(load_recipe().model)
    assert main(["inspect", "--json", "optim.optimizer=adamw", "optim.freeze=[backbone.*, vision.*]"]) == 0
    memory = json.loads(capsys.readouterr().out)["memory_bytes"]
    assert memory["weights"] == sum(tensor.nbytes for tensor in model.state_dict().values())
    assert memory["optimizer"] == 2 * memory["gradients"] == 2 * 2 * model.lm_head.weight.nbytes


def test_the_printed_recipe_can_be_trained_from(capsys, tmp_path):
    assert main(["inspect", "model.num_experts=4"]) == 0
    (tmp_path / "printed.yaml").write_text(capsys.readouterr().out)
    assert load_recipe(tmp_path / "printed.yaml") == load_recipe(overrides=["model.num_experts=4"])


def test_a_layout_is_planned_for_a_card(capsys):
    layout = ["parallel.shard=all", "parallel.expert=4", "trainer.devices=8", "trainer.num_nodes=2"]
    assert main(["inspect", "pretrain/tiny", *layout, "--card", "B200", "--mfu", "0.4", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["layout"] == {
        "ranks": 16,
        "shard": 16,
        "expert": 4,
        "context": 1,
        "vision": 1,
        "data": 16,
        "nodes": 2,
    }
    assert report["traffic_bytes"].keys() == {"weights", "gradients", "optimizer", "tokens", "expert copies"}
    flops = report["flops_per_token"] * report["tokens_per_step"]
    assert report["step_seconds"]["compute"] == pytest.approx(flops / (0.4 * 2250e12))


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["--card", "tpu"], "a100, h100, h200, b200"),
        (["--mfu", "40"], "such as 0.35"),
        (["parallel.expert=3"], "must divide model.num_experts"),
        (["parallel.context=4", "trainer.devices=2"], "needs a multiple of 4 ranks"),
    ],
)
def test_what_cannot_be_planned_is_refused(capsys, arguments, reason):
    assert main(["inspect", *arguments]) == 2
    assert reason in capsys.readouterr().err


@pytest.mark.parametrize(("rows", "verdict"), [(16, "fits"), (300, "may not fit"), (640, "does not fit")])
def test_the_verdict_leaves_room_for_what_is_not_counted(capsys, rows, verdict):
    assert main(["inspect", "pretrain/tiny", f"data.batch_size={rows}", "run.cuda_graphs=false"]) == 0
    assert f"h100: {verdict} in" in capsys.readouterr().out
