"""Compute the arms' mean scores, their pairwise differences, and scaling laws."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from archlab.errors import InvalidInputError, suggest_match
from archlab.evaluation.metrics import METRIC_COLUMNS
from archlab.studies.reports.arms import StudyResults, group_families
from archlab.studies.reports.cells import RECORDED_KEYS, CellValue
from archlab.studies.reports.extrapolation import Extrapolation
from archlab.studies.reports.runs import (
    LOSSES,
    Arm,
    RunRecord,
    find_source_arms,
    group_by,
    group_comparable,
)
from archlab.studies.reports.statistics import (
    ALPHA,
    Estimate,
    PowerLaw,
    apply_holm_correction,
    compute_jackknife,
    estimate_mean,
    extrapolate_seeds,
)

MAX_ARMS_FOR_ALL_PAIRS = 5
SCALE_KEYS = ("size", "optim.lr", "optim.warmup", "trainer.max_steps", "batch")
SYNTHETIC_DATA_PREFIXES = "archlab.data.generated.", "archlab.data.recall."  # one correct output


@dataclass(frozen=True)
class Difference:
    """`first` minus `second`. `p` and `detectable_effect` correct for multiple comparisons."""

    first: Arm
    second: Arm
    estimate: Estimate
    is_paired: bool
    p: float
    detectable_effect: float
    winner: Arm | None


@dataclass(frozen=True)
class ScalingLaw:
    """Test bits per byte against a key of result.json, for arms that differ only in scale."""

    family: str
    arms: list[Arm]
    axis: str
    law: PowerLaw


@dataclass(frozen=True)
class Comparison:
    """The numeric results of a report. `columns` and `rows` are the contents of report.csv."""

    study: StudyResults
    metric: str
    scores: dict[Arm, dict[str, Estimate]]
    differences: list[Difference]
    laws: list[ScalingLaw]
    extrapolations: dict[Arm, Extrapolation]

    @property
    def winners(self) -> list[Arm]:
        """The arms that are significantly better than every comparable arm."""
        wins = [difference.winner for difference in self.differences]
        groups = group_comparable(self.study.arms, self.metric)
        return [arm for arms in groups for arm in arms if 0 < wins.count(arm) == len(arms) - 1]

    def list_detectable_effects(self, extra_seeds: int = 0) -> list[float]:
        """Return the minimum detectable effect of each tested pair that has nonzero variance."""
        estimates = [extrapolate_seeds(d.estimate, extra_seeds) for d in self.differences]
        return [
            difference.compute_detectable_effect(len(estimates))
            for difference in estimates
            if difference.get_margin()
        ]

    @property
    def columns(self) -> list[str]:
        scores = [
            f"test.{name}{suffix}" for name in METRIC_COLUMNS for suffix in ("", ".low", ".high")
        ]
        return [
            "arm",
            "seeds",
            "left_out",
            "test_set",
            "lr",
            *RECORDED_KEYS,
            *scores,
            "test.candidates",
        ]

    @property
    def rows(self) -> list[list[CellValue]]:
        rows = []
        for arm in self.study.arms:
            test_set = arm.get_data_hash("test_spans") if arm.finished else None
            row: list[CellValue] = [arm.name, len(arm.finished), arm.exclusions, test_set, arm.lr]
            row += map(arm.get_mean, RECORDED_KEYS)
            for score in map(self.scores[arm].get, METRIC_COLUMNS):
                row += [score.value, *score.interval] if score else [None] * 3
            rows.append([*row, arm.get_mean("test.candidates")])
        return rows


def compare(
    study: StudyResults, metric: str | None = None, baseline: str | None = None
) -> Comparison:
    """Test pairs of arms on `metric`: each against the `baseline` arm, if one is named."""
    metric = _select_metric(study, metric)
    names = [arm.name for arm in study.arms]
    if baseline is not None and baseline not in names:
        raise InvalidInputError(
            f"baseline={baseline} is not an arm. {suggest_match(baseline, names)}"
        )
    scores: dict[Arm, dict[str, Estimate]] = {}
    samples = {}
    for arm in study.arms:
        arm_samples = _compute_samples(arm)
        scores[arm] = {name: estimate_mean(sample) for name, sample in arm_samples.items()}
        if metric in arm_samples and scores[arm][metric].noise:
            samples[arm] = arm_samples[metric]

    tests, source_arms = [], find_source_arms(study.arms)
    for group in group_comparable(samples, metric):
        for arms in group_by(group, lambda arm: samples[arm].shape[1]):
            for a, b in _select_pairs(arms, baseline, source_arms):
                if source_arms.get(b) is a:
                    a, b = b, a
                x, y = samples[a], samples[b]
                paired = [run.seed for run in a.finished] == [run.seed for run in b.finished]
                if source_arms.get(a) is b:  # pair each run with its source; b may have more runs
                    ids = [run.id for run in b.finished]
                    y, paired = y[[ids.index(run.source_id) for run in a.finished]], True
                tests.append(
                    (a, b, estimate_mean(x - y) if paired else estimate_mean(x, -y), paired)
                )
    differences = []
    for (a, b, delta, paired), p in zip(
        tests, apply_holm_correction([test[2].p for test in tests]), strict=True
    ):
        better = a if (delta.value < 0) == (metric in LOSSES) else b
        winner = better if p < ALPHA else None
        differences.append(
            Difference(a, b, delta, paired, p, delta.compute_detectable_effect(len(tests)), winner)
        )
    scored = [arm for arm in study.arms if metric in scores[arm]]
    extrapolations = {
        arm: extrapolation
        for arm in scored
        if (extrapolation := Extrapolation.from_arm(arm, metric))
    }
    return Comparison(
        study, metric, scores, differences, list(_fit_scaling_laws(study.arms)), extrapolations
    )


def _select_metric(study: StudyResults, metric: str | None) -> str:
    """Return `metric`, or else the study's metric, or else the default for the task."""
    finished = [arm for arm in study.arms if arm.finished]
    data_classes = [arm.finished[0].config.get("data._target_", "") for arm in finished]
    if any(arm.get_mean("test.bleu") is None for arm in finished):
        candidates = "bits_per_byte", "recall1", "probe_accuracy"
        default = max(candidates, key=lambda name: sum(map(len, group_comparable(finished, name))))
    elif all(r.startswith(SYNTHETIC_DATA_PREFIXES) for r in data_classes) or all(
        map(_has_short_targets, finished)
    ):
        default = "exact_match"
    else:
        default = "bleu"
    metric = metric or study.metric or default
    available = [
        name for name in METRIC_COLUMNS if not finished or group_comparable(finished, name)
    ]
    if metric not in available:
        raise InvalidInputError(
            f"metric={metric} is not a test score of these runs. {suggest_match(metric, available)}"
        )
    return metric


def _has_short_targets(arm: Arm) -> bool:
    """Return whether all references have under four words, so that even a perfect BLEU is 0."""
    counts = arm.finished[0].read_statistics(["bleu"])["bleu"]  # column 1: reference length
    return counts[..., 1:2].max(initial=0) < 4


def _compute_samples(arm: Arm) -> dict[str, np.ndarray]:
    """Return each metric's jackknife table. [seeds, 1 + blocks]"""
    metrics = [name for name in METRIC_COLUMNS if arm.get_mean(f"test.{name}") is not None]
    rows: dict[str, list[np.ndarray]] = {name: [] for name in metrics}
    for run in arm.finished:
        columns = run.read_statistics(
            dict.fromkeys(c for name in metrics for c in METRIC_COLUMNS[name])
        )
        for name in metrics:
            rows[name].append(_compute_verified_jackknife(run, name, columns))
            if len(rows[name][-1]) != len(rows[name][0]):
                raise run.build_corruption_error(
                    "test.parquet", "its example count differs from other seeds'"
                )
    return {name: np.array(sample) for name, sample in rows.items()}


def _compute_verified_jackknife(
    run: RunRecord, metric: str, columns: dict[str, np.ndarray]
) -> np.ndarray:
    try:
        row = compute_jackknife(metric, columns)
    except (ValueError, TypeError, IndexError) as error:
        raise run.build_corruption_error(
            "test.parquet", f"{metric} cannot be computed from it"
        ) from error
    recorded = run.result[f"test.{metric}"]
    if not math.isclose(row[0], recorded, rel_tol=1e-4, abs_tol=1e-6):
        raise run.build_corruption_error(
            "test.parquet", f"its {metric} is {row[0]:g}, result.json's {recorded:g}"
        )
    return row


def _select_pairs(
    arms: list[Arm], baseline: str | None, source_arms: dict[Arm, Arm]
) -> list[tuple[Arm, Arm]]:
    """Select the pairs of `arms` to test, independently of their scores.

    Each test reduces the power of the others. So among many arms, each is paired, per setting, with
    the first arm that differs only in that setting, or else with the first arm of all. A compressed
    arm is always paired with its source.
    """
    if baseline is not None:
        return [(a, b) for b in arms if b.name == baseline for a in arms if a is not b]
    if len(arms) <= MAX_ARMS_FOR_ALL_PAIRS:
        return list(combinations(arms, 2))
    pairs: dict[frozenset[Arm], tuple[Arm, Arm]] = {}
    for i, arm in enumerate(arms):
        references = {"method": source_arms[arm]} if source_arms.get(arm) in arms else {}
        for earlier in arms[:i]:
            changed = {key for key, _ in arm.settings.items() ^ earlier.settings.items()}
            if len(changed) == 1:
                references.setdefault(changed.pop(), earlier)
        for reference in references.values() or arms[: min(i, 1)]:
            pairs.setdefault(frozenset((arm, reference)), (arm, reference))
    return list(pairs.values())


def _fit_scaling_laws(arms: list[Arm]) -> Iterator[ScalingLaw]:
    """Yield a law per family and axis with at least three sizes that span a factor of 2 or more."""
    for group in group_comparable(arms, "bits_per_byte"):
        for name, family in group_families(group, SCALE_KEYS):
            sizes = group_by(family, lambda arm: arm.get_mean("parameters"))
            best = [
                min(size, key=lambda arm: arm.get_mean("val.bits_per_byte") or 0) for size in sizes
            ]
            losses = [arm.get_mean("test.bits_per_byte") or 0 for arm in best]
            for axis in ("block_parameters", "train_flops"):
                x = [arm.get_mean(axis) or 0 for arm in best]
                if len(best) >= 3 and max(x) >= 2 * min(x) and min(*x, *losses) > 0:
                    yield ScalingLaw(name, best, axis, PowerLaw.fit(x, losses))
