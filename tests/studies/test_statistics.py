import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from archlab.studies.reports.statistics import (
    Estimate,
    PowerLaw,
    apply_holm_correction,
    compute_jackknife,
    estimate_mean,
    extrapolate_seeds,
)

SIMULATION = Path(__file__).parents[2] / "experiments/statistics/simulate.py"


def build_jackknife_table(values):
    """Return the jackknife table of per-example scores. `values` is [seeds, examples]."""
    return np.array(
        [compute_jackknife("rouge1", {"rouge1": row}) for row in np.array(values, float)]
    )


def test_seed_noise_alone_matches_paired_t_test():
    a, b = [30.1, 31.0, 30.4], [29.0, 29.5, 29.6]
    difference = estimate_mean(
        build_jackknife_table(np.tile(a, (10, 1)).T) - build_jackknife_table(np.tile(b, (10, 1)).T)
    )
    expected = stats.ttest_rel(a, b)
    assert difference.p == pytest.approx(expected.pvalue)
    assert difference.interval == pytest.approx(tuple(expected.confidence_interval()))


def test_example_noise_alone_matches_one_sample_t_test():
    values = np.random.default_rng(0).normal(0.2, 1, 150)
    mean = estimate_mean(build_jackknife_table([values] * 3))
    expected = stats.ttest_1samp(values, 0)
    assert mean.p == pytest.approx(expected.pvalue)
    assert mean.interval == pytest.approx(tuple(expected.confidence_interval()))


@pytest.mark.parametrize("paired", [True, False])
def test_variance_components_are_counted_once(paired):
    rng, components = np.random.default_rng(0), []
    for _ in range(60):
        shared = 5 * rng.normal(size=100)  # cancels in a difference
        a, b = (
            build_jackknife_table(shared + rng.normal(size=100) + 2 * rng.normal(size=(3, 100)))
            for _ in "ab"
        )
        *seeds, examples = (estimate_mean(a - b) if paired else estimate_mean(a, -b)).noise
        components.append((sum(variance for variance, _ in seeds), examples[0]))
    assert np.mean(components, 0) == pytest.approx([2 * 4 / 300, 2 / 100], rel=0.2)


def test_sorted_test_set_preserves_interval_width():
    values = np.sort(np.random.default_rng(0).normal(size=4001))
    assert estimate_mean(build_jackknife_table([values] * 2)).get_margin() == pytest.approx(
        1.96 * stats.sem(values), rel=0.15
    )


@pytest.mark.parametrize("values", [[[1, 2, 3]], [[1], [2], [3]]], ids=["seed", "example"])
def test_single_seed_or_example_has_no_interval(values):
    mean = estimate_mean(build_jackknife_table(values))
    assert (mean.value, mean.interval, mean.p) == (2, (None, None), 1)


def test_identical_scores_have_p_value_one():
    assert (
        estimate_mean(
            build_jackknife_table(np.ones((3, 9))) - build_jackknife_table(np.ones((3, 9)))
        ).p
        == 1
    )


def test_holm_correction():
    assert apply_holm_correction([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])
    assert apply_holm_correction([]) == []


@pytest.mark.parametrize(("seeds", "tests"), [(2, 300), (3, 3), (10, 1)])
def test_detectable_effect_has_80_percent_power(seeds, tests):
    effect = extrapolate_seeds(
        Estimate(0, ((1 / 2, 1), (0, 199))), seeds - 2
    ).compute_detectable_effect(tests)
    samples = np.random.default_rng(0).normal(effect, 1, (seeds, 20_000))
    assert np.mean(stats.ttest_1samp(samples, 0).pvalue < 0.05 / tests) == pytest.approx(
        0.8, abs=0.01
    )


def test_power_law_intervals_have_95_percent_coverage():
    rng, sizes, covered = np.random.default_rng(0), np.geomspace(1e5, 1e8, 5), []
    for _ in range(500):
        law = PowerLaw.fit(sizes, 3 * sizes**-0.1 * rng.lognormal(0, 0.02, 5))
        low, _, high = law.predict_band(np.array(1e7))
        covered.append(
            [abs(law.exponent.value - 0.1) < law.exponent.get_margin(), low < 3 * 1e7**-0.1 < high]
        )
    assert np.mean(covered, 0) == pytest.approx([0.95, 0.95], abs=0.025)


def test_simulated_false_positive_rate_and_power():
    script = runpy.run_path(str(SIMULATION))
    simulate, scenario = script["simulate_trials"], script["Scenario"]
    combined, seeds_only, *_ = simulate(
        scenario(examples=100, seed=(0, 0, 0), interaction_std=6), 300
    )
    assert combined <= 0.06 < seeds_only
    combined, _, examples_only, *_ = simulate(scenario(examples=100, seed=(0.7, 0.7, 0.7)), 300)
    assert combined <= 0.06 < examples_only
    assert simulate(scenario(effect_size=1.5), 40)[3] > 0.8
