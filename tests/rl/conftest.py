import pytest

from tests.rl.helpers import COLD_START, EXPERT, MODEL, SHARED
from tests.runs.helpers import fit


@pytest.fixture(scope="session")
def cold_start(tmp_path_factory):
    """A finished run whose model answers in good form. Tests only read it."""
    folder = tmp_path_factory.mktemp("cold-start")
    (folder / "sft.yaml").write_text(MODEL + SHARED + COLD_START)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("K3LAB_CACHE", str(folder / "cache"))
        assert fit(folder / "sft.yaml", folder / "run") == 0
    return folder / "run"


@pytest.fixture(scope="session")
def expert_recipe(cold_start):
    recipe = cold_start.with_name("expert.yaml")
    recipe.write_text(SHARED + EXPERT.replace("START", str(cold_start)))
    return recipe


@pytest.fixture(scope="session")
def expert(expert_recipe):
    """That recipe's run, with partial rollouts, finished without a break."""
    assert fit(expert_recipe, expert_recipe.with_name("expert"), "run.checkpoint_every=1") == 0
    return expert_recipe.with_name("expert")
