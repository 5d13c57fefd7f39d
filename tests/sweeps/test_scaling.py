import itertools

import numpy as np
import pytest

from k3lab.errors import UserError
from k3lab.sweeps.scaling import compute_multiplier, fit_power_laws, fit_surface

# The scaling sweep of the Attention Residuals paper.
ACTIVE = np.array([194, 241, 296, 436, 528]) * 1e6
TOKENS = np.array([38.7, 45.4, 62.1, 87.9, 119.0]) * 1e9
LOSSES = {
    "baseline": [1.931, 1.895, 1.829, 1.766, 1.719],
    "block": [1.909, 1.875, 1.809, 1.746, 1.693],
    "full": [1.899, 1.874, 1.804, 1.737, 1.692],
}
PETAFLOP_DAY = 8.64e19


def test_the_attention_residuals_table_gives_the_paper_s_exponents_and_multiplier():
    compute = 6 * ACTIVE * TOKENS / PETAFLOP_DAY
    laws = fit_power_laws({name: (compute, losses) for name, losses in LOSSES.items()})
    for name, published in (("baseline", 0.057), ("block", 0.058), ("full", 0.057)):
        assert laws[name].exponent.value == pytest.approx(published, abs=0.004)
        assert laws[name].exponent.covers(published)
    multiplier = compute_multiplier(laws["block"], laws["baseline"], compute[-1])
    assert multiplier.value == pytest.approx(1.25, abs=0.04)
    assert 1 < multiplier.low < 1.25 < multiplier.high


def test_an_exact_law_is_recovered():
    compute = np.geomspace(1e12, 1e15, 4)
    laws = fit_power_laws({"old": (compute, 30 * compute**-0.07), "new": (compute / 2, 30 * (1.25 * compute) ** -0.07)})
    assert (laws["old"].coefficient, laws["old"].exponent.value) == pytest.approx((30, 0.07))
    assert compute_multiplier(laws["new"], laws["old"], 1e13).value == pytest.approx(2.5)


def coverage(sizes, seeds, size_offset=0.0, seed_offset=0.0, missing=0, ladders=300):
    """Of the exponent and of the multiplier. The offsets are each family's own, so they do not cancel."""
    random, covered = np.random.default_rng(0), []
    cells = list(itertools.product(range(sizes), range(seeds)))[missing:]
    size, seed = np.transpose(cells)
    compute = np.geomspace(1e12, 1e14, sizes)[size]
    for _ in range(ladders):
        noise = random.normal(0, 0.005, len(cells)) + random.normal(0, 0.002, (2, len(cells)))
        noise += random.normal(0, size_offset, (2, sizes))[:, size] + random.normal(0, seed_offset, (2, seeds))[:, seed]
        old, new = 30 * np.outer([1, 1.5], compute) ** -0.07 * np.exp(noise)
        laws = fit_power_laws({"old": (compute, old), "new": (compute, new)}, resamples=1000, cells=cells)
        multiplier = compute_multiplier(laws["new"], laws["old"], 1e13)
        covered.append([laws["old"].exponent.covers(0.07), multiplier.covers(1.5)])
    return np.mean(covered, axis=0)


def test_with_one_seed_intervals_cover_the_true_exponent_and_multiplier_about_95_times_in_100():
    assert coverage(5, 1, ladders=800) == pytest.approx([0.955, 0.955], abs=0.03)


@pytest.mark.parametrize(
    "offsets",
    [{}, {"size_offset": 0.006}, {"seed_offset": 0.006}, {"size_offset": 0.006, "seed_offset": 0.006, "missing": 2}],
    ids=["none", "size", "seed", "both"],
)
def test_intervals_cover_the_truth_when_a_size_or_a_seed_shares_an_offset(offsets):
    assert coverage(4, 3, **offsets).min() >= 0.925


def test_repeating_a_ladder_s_runs_does_not_narrow_its_intervals():
    compute = 6 * ACTIVE * TOKENS
    once, thrice = (
        fit_power_laws({"one": (np.tile(compute, times), LOSSES["block"] * times)})["one"].exponent for times in (1, 3)
    )
    assert (thrice.low, thrice.high) == pytest.approx((once.low, once.high))


@pytest.mark.parametrize("cells", [["a0", "b0"], ["a0", "b0", "b0"], ["a0", "b0", "b1"]])
def test_cells_that_do_not_fit_the_runs_are_refused(cells):
    with pytest.raises(UserError, match="cells needs"):
        fit_power_laws({"one": ([1, 2, 3], [4, 3, 2])}, cells=list(map(tuple, cells)))


def test_a_baseline_that_does_not_improve_gives_no_multiplier():
    compute = [1e12, 1e13, 1e14, 1e15]
    laws = fit_power_laws({"flat": (compute, [4.0, 4.1, 3.9, 4.0]), "new": (compute, [4.0, 3.5, 3.0, 2.6])})
    assert compute_multiplier(laws["new"], laws["flat"], 1e13) is None


@pytest.mark.parametrize("family", [([1, 2], [4, 3]), ([1, 2, 3], [4, 3, 0]), ([1, 2, 3], [4, 3])])
def test_too_few_or_impossible_points_are_refused(family):
    with pytest.raises(UserError, match="needs"):
        fit_power_laws({"one": family})


def surface(parameters, tokens, noise, seed=0):
    losses = 1.7 + 400 * parameters**-0.34 + 410 * tokens**-0.28
    return losses * np.exp(np.random.default_rng(seed).normal(0, noise, len(losses)))


WIDE = np.array(list(itertools.product(np.geomspace(1e6, 1e9, 4), np.geomspace(1e8, 1e11, 4)))).T


def test_the_two_exponents_are_found_from_a_wide_grid_despite_a_bad_run():
    losses = surface(*WIDE, noise=0)
    losses[5] *= 1.1
    fit = fit_surface(*WIDE, losses, resamples=2)
    assert (fit.floor.value, fit.alpha.value, fit.beta.value) == pytest.approx((1.7, 0.34, 0.28), rel=0.01)
    assert fit_surface(*WIDE, surface(*WIDE, noise=0.002), resamples=30).doubt == ""


def test_six_sizes_within_a_decade_cannot_separate_the_exponents():
    parameters = np.geomspace(1e8, 6e8, 6)
    fit = fit_surface(parameters, 20 * parameters, surface(parameters, 20 * parameters, noise=0.002), resamples=20)
    assert "less than a decade" in fit.doubt
    assert fit.alpha.high - fit.alpha.low > 0.34


@pytest.mark.slow
def test_the_two_exponents_intervals_cover_the_truth():
    fits = [fit_surface(*WIDE, surface(*WIDE, noise=0.003, seed=seed), resamples=50) for seed in range(20)]
    assert max(fit.alpha.high - fit.alpha.low for fit in fits) < 0.05
    assert np.mean([[fit.alpha.covers(0.34), fit.beta.covers(0.28)] for fit in fits]) >= 0.85
