import numpy as np
import pytest
from scipy import stats

from k3lab.sweeps.statistics import mean_interval, paired_differences, pairwise_differences

EFFECTS = np.array([0, 0, 0, -0.02, 0.05])


def simulate(random, noise, seeds=3):
    """Seeds differ from each other by far more than arms do."""
    values = 4 + EFFECTS[:, None] + random.normal(0, 0.2, seeds) + random.normal(0, noise, (seeds, len(EFFECTS))).T
    return {str(arm): dict(enumerate(row)) for arm, row in enumerate(values)}


def test_a_mean_s_interval_covers_the_truth_95_times_in_100():
    samples = np.random.default_rng(0).normal(4, 0.1, (2000, 3))
    assert np.mean([mean_interval(sample).covers(4) for sample in samples]) == pytest.approx(0.95, abs=0.015)


@pytest.mark.parametrize(
    ("pool_variance", "noise"), [(False, 0.01), (False, [0.01, 0.01, 0.1, 0.01, 0.001]), (True, 0.01)]
)
def test_all_the_intervals_hold_at_once_95_times_in_100(pool_variance, noise):
    random, held = np.random.default_rng(0), []
    for _ in range(1000):
        differences = paired_differences(simulate(random, noise), "0", pool_variance=pool_variance)
        held.append(all(one.estimate.covers(EFFECTS[int(arm)]) for arm, one in differences.items()))
        assert all(one.is_separated == (one.p_value < 0.05) for one in differences.values())
    assert 0.935 < np.mean(held) < 0.975


def test_a_difference_is_the_paired_t_test_with_bonferroni_s_correction():
    arms = simulate(np.random.default_rng(1), 0.002, seeds=5)
    ours = paired_differences(arms, "0")["3"]
    theirs = stats.ttest_rel(list(arms["3"].values()), list(arms["0"].values()))
    assert (ours.estimate.low, ours.estimate.high) == pytest.approx(theirs.confidence_interval(1 - 0.05 / 4))
    assert ours.p_value == pytest.approx(4 * theirs.pvalue)
    # Unpaired, the seeds' own spread would hide it.
    assert ours.is_separated
    assert mean_interval(arms["0"].values()).covers(mean_interval(arms["3"].values()).value)


def test_pooling_changes_nothing_for_two_arms_and_finds_more_among_five():
    random = np.random.default_rng(2)
    two = {arm: values for arm, values in simulate(random, 0.01).items() if arm in "04"}
    own, pooled = (paired_differences(two, "0", pool_variance=pool)["4"].estimate for pool in (False, True))
    assert vars(pooled) == pytest.approx(vars(own))

    sweeps = [simulate(random, 0.01) for _ in range(100)]
    own, pooled = (
        sum(paired_differences(arms, "0", pool_variance=pool)["4"].is_separated for arms in sweeps)
        for pool in (False, True)
    )
    assert own < 60 < 90 < pooled


@pytest.mark.parametrize("pool_variance", [False, True])
def test_only_shared_seeds_are_paired_and_too_few_separate_nothing(pool_variance):
    base = {0: 4.1, 1: 5.3, 2: 6.7}
    arms = {"base": base, "gaps": {1: 4.3, 2: 5.6, 7: 0.0}, "single": {0: 1.0}, "none": {}}
    differences = paired_differences(arms, "base", pool_variance=pool_variance)
    assert differences.keys() == {"gaps", "single"}
    assert differences["gaps"].by_seed == pytest.approx({1: -1.0, 2: -1.1})
    assert not differences["single"].is_separated
    assert not paired_differences({"a": base, "b": base}, "a", pool_variance=pool_variance)["b"].is_separated


def test_every_pair_is_compared_once_and_corrected_for_the_number_of_pairs():
    values = np.random.default_rng(0).normal(np.arange(4)[:, None], 0.1, (4, 5))
    pairs = pairwise_differences({arm: dict(enumerate(row)) for arm, row in zip("abcd", values, strict=True)})
    assert sorted(map("".join, pairs)) == ["ba", "ca", "cb", "da", "db", "dc"]
    assert pairs["d", "b"].p_value == pytest.approx(6 * stats.ttest_rel(values[3], values[1]).pvalue)
