"""Simulate the false positive rate and the power of the reports' significance tests.

Each trial draws a new test set and new seeds for three arms, and tests all three pairs as a report
does. Run: python experiments/statistics/simulate.py [trials]
"""

import sys
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
from scipy import special, stats

from archlab.studies.reports.statistics import (
    ALPHA,
    apply_holm_correction,
    compute_jackknife,
    estimate_mean,
)


@dataclass(frozen=True)
class Scenario:
    """A run's success logit on an example is a sum of normal effects with these parameters."""

    metric: str = "exact_match"
    examples: int = 1000
    seeds: int = 3
    mean_logit: float = 0.0
    effect_size: float = 0.0  # added to the first arm
    seed: tuple[float, float, float] = (0.1, 0.1, 0.1)  # each arm's standard deviation over seeds
    shared_seed_std: float = 0.05  # shared by the arms' runs with one seed
    interaction_std: float = 0.5  # arm-by-example interaction, the same for all seeds
    failure_probability: float = 0.0  # that a run fails to learn

    def sample_tables(self, rng: np.random.Generator) -> np.ndarray:
        """Return the jackknife tables of three arms: [arms, seeds, 1 + blocks]."""
        run_shape = (3, self.seeds, 1)
        logits = (
            self.mean_logit
            + np.reshape([self.effect_size, 0, 0], (3, 1, 1))
            + rng.normal(size=self.examples)
            + self.interaction_std * rng.normal(size=(3, 1, self.examples))
            + self.shared_seed_std * rng.normal(size=(self.seeds, 1))
            + np.reshape(self.seed, (3, 1, 1)) * rng.normal(size=run_shape)
            - 3 * (rng.random(run_shape) < self.failure_probability)
        )
        length = rng.integers(5, 25, self.examples)
        return np.array(
            [
                [
                    compute_jackknife(self.metric, self.sample_columns(rng, probability, length))
                    for probability in arm
                ]
                for arm in special.expit(logits)
            ]
        )

    def sample_columns(
        self, rng: np.random.Generator, probability: np.ndarray, length: np.ndarray
    ) -> dict:
        if self.metric == "exact_match":
            return {"exact_match": rng.binomial(1, probability)}
        output_length = length + rng.integers(-1, 2, len(length))
        ngrams = output_length[:, None] - np.arange(4)
        matched = rng.binomial(ngrams, probability[:, None] ** np.arange(1, 5))
        return {"bleu": np.c_[output_length, length, matched, ngrams]}


def run_trial(scenario: Scenario, rng: np.random.Generator) -> list[float]:
    tables = [a - b for a, b in combinations(scenario.sample_tables(rng), 2)]
    differences = [estimate_mean(table) for table in tables]
    p = apply_holm_correction([difference.p for difference in differences])
    seeds_only = apply_holm_correction([_compute_t_test_p(table[:, 0]) for table in tables])
    examples_only = apply_holm_correction(
        [_compute_t_test_p(table[:, 0].mean() + table[:, 1:].mean(0)) for table in tables]
    )
    first = differences[0]
    return [
        *(min(ps) < ALPHA for ps in (p, seeds_only, examples_only)),
        p[0] < ALPHA and first.value > 0,
        first.value,
        first.compute_detectable_effect(len(p)) ** 2,
    ]


def _compute_t_test_p(values: np.ndarray) -> float:
    standard_error = values.std(ddof=1) / len(values) ** 0.5
    return (
        2 * stats.t.sf(abs(values.mean()) / standard_error, len(values) - 1)
        if standard_error
        else 1.0
    )


def simulate_trials(scenario: Scenario, trial_count: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    return np.mean([run_trial(scenario, rng) for _ in range(trial_count)], axis=0)


BLEU = Scenario(
    "bleu", mean_logit=0.3, seed=(0.02, 0.02, 0.02), shared_seed_std=0.01, interaction_std=0.2
)
NULL_SCENARIOS = {
    "BLEU": BLEU,
    "Exact match": Scenario(),
    "Seed noise dominates": Scenario(seed=(0.5, 0.5, 0.5)),
    "Test noise dominates": Scenario(seed=(0, 0, 0), interaction_std=3),
    "One arm ten times as unsteady": Scenario(seed=(0.5, 0.05, 0.05)),
    "50 test examples": Scenario(examples=50),
    "Scores near 99%": Scenario(mean_logit=5.2),
    "Half the runs fail to learn": Scenario(failure_probability=0.5),
    "2 seeds": Scenario(seeds=2),
}

if __name__ == "__main__":
    trials = int(sys.argv[1]) if sys.argv[1:] else 1000
    print(
        "| Equal arms | archlab | Seeds only | Test examples only |\n| --- | ---: | ---: | ---: |"
    )
    for name, scenario in NULL_SCENARIOS.items():
        rates = simulate_trials(scenario, trials)[:3]
        print(f"| {name} | {' | '.join(f'{rate:.1%}' for rate in rates)} |", flush=True)
    print("\n| Seeds | True lead in BLEU | Found | Smallest detectable, as printed |")
    print("| ---: | ---: | ---: | ---: |")
    for seeds, effect_size in [(3, 0.05), (3, 0.1), (3, 0.17), (3, 0.25), (5, 0.05), (5, 0.1)]:
        *_, power, size, detectable = simulate_trials(
            replace(BLEU, seeds=seeds, effect_size=effect_size), trials // 4
        )
        print(f"| {seeds} | {size:.1f} | {power:.0%} | {detectable**0.5:.1f} |", flush=True)
