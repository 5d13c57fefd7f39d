import pytest

from k3lab.optim import OptimConfig
from k3lab.optim.schedules import lr_factor


def test_cosine_warms_up_then_falls_to_its_floor():
    config = OptimConfig(warmup_fraction=0.1, final_lr_fraction=0.2)
    assert [lr_factor(config, step, 100) for step in (1, 10, 55, 100)] == pytest.approx([0.1, 1, 0.6, 0.2])


def test_wsd_holds_the_peak_then_falls_in_a_line():
    config = OptimConfig(schedule="wsd", warmup_fraction=0.1, decay_fraction=0.2, final_lr_fraction=0)
    assert [lr_factor(config, step, 100) for step in (5, 11, 80, 90, 100)] == pytest.approx([0.5, 1, 1, 0.5, 0])


@pytest.mark.parametrize("schedule", ["cosine", "wsd"])
@pytest.mark.parametrize("max_steps", [1, 2, 3])
def test_the_shortest_runs_still_learn(schedule, max_steps):
    config = OptimConfig(schedule=schedule)
    assert all(0 < lr_factor(config, step, max_steps) <= 1 for step in range(1, max_steps + 1))
