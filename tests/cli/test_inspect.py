import json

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
