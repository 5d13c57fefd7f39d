"""Steps of distillation as a GPU takes them: sampler, teacher and trainer in the kernels, and in bfloat16.

Triton's interpreter has no bfloat16, so without a GPU the two are tried apart.
"""

import pytest

from k3lab.runs.metrics import read_metrics
from tests.ops.helpers import DEVICE
from tests.rl.helpers import COLD_START, EXPERT, MODEL, SHARED
from tests.runs.helpers import fit

pytest.importorskip("triton")

TOGETHER = [("auto", "bf16-mixed", 0.03)]  # On a card, KDA's kernels take no float32.
APART = [("triton", "32-true", 1e-4), *TOGETHER]


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    """Distils a cold start into itself. With every expert active, rounding cannot change the routing."""
    folder = tmp_path_factory.mktemp("wide-heads")
    shape = "model.linear_attn_config.head_dim=32", "model.num_experts=2"
    (folder / "sft.yaml").write_text(MODEL + SHARED + COLD_START)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("K3LAB_CACHE", str(folder / "cache"))
        assert fit(folder / "sft.yaml", folder / "run", *shape, "budgets.in_advance=false") == 0
    teacher = f"rl.tau: null\nrl.teachers.same: {{model: {folder / 'run'}, effort: max}}\n"
    (folder / "student.yaml").write_text(SHARED + EXPERT.replace("START", str(folder / "run")) + teacher)
    return folder / "student.yaml"


@pytest.mark.slow
@pytest.mark.parametrize(("kernels", "precision", "rounding"), TOGETHER if DEVICE == "cuda" else APART)
def test_sampler_and_trainer_agree_and_leave_the_teacher_together(recipe, tmp_path, kernels, precision, rounding):
    device = f"trainer.accelerator={DEVICE}", "trainer.devices=1", f"trainer.precision={precision}"
    sizes = "rollouts.tasks=[coin]", "data.batch_size=1", "rl.group_size=2", "rollouts.max_tokens=3"
    # The teacher's reward starts at zero, so it is weight decay that moves the student.
    steps = "trainer.max_steps=2", "optim.weight_decay=200", "rl.finish_share=1", "rollouts.val_problems=1"
    assert fit(recipe, tmp_path, f"run.kernels={kernels}", *device, *sizes, *steps) == 0

    first, second = read_metrics(tmp_path / "metrics.csv")
    assert abs(first["train/teacher_kl"]) < rounding < second["train/teacher_kl"]
    assert max(first["train/sampler_gap"], second["train/sampler_gap"]) < rounding
