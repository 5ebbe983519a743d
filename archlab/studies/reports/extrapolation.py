"""Test scores within and beyond the maximum training length of an arm."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from archlab.evaluation.metrics import METRIC_COLUMNS
from archlab.studies.reports.runs import Arm
from archlab.studies.reports.statistics import Estimate, compute_jackknife, estimate_mean

LENGTH_COLUMNS = {"source": "source_tokens", "target": "tokens"}  # columns of test.parquet
MIN_LONGER_FRACTION = 0.05  # by chance, a few test examples exceed any training length


@dataclass(frozen=True)
class Extrapolation:
    side: str  # "source" or "target"
    max_length: int  # in training
    within: Estimate | None  # None if every test example is longer
    beyond: Estimate | None

    @classmethod
    def from_arm(cls, arm: Arm, metric: str) -> Self | None:
        """Split `metric` by source length, or else target length. None if too few are longer."""
        if any("init.name" in run.result for run in arm.finished):
            return None  # the lengths in pretraining are unknown
        for side, column in LENGTH_COLUMNS.items():
            max_length = arm.get_mean(f"longest_trained.{side}")
            if max_length is None:
                break
            is_longer = arm.finished[0].read_statistics([column])[column] > max_length
            if is_longer.mean() >= MIN_LONGER_FRACTION:
                return cls(
                    side,
                    int(max_length),
                    *(_estimate_subset(arm, metric, m) for m in (~is_longer, is_longer)),
                )
        return None


def _estimate_subset(arm: Arm, metric: str, mask: np.ndarray) -> Estimate | None:
    if not mask.any():
        return None
    seeds = (run.read_statistics(METRIC_COLUMNS[metric]).items() for run in arm.finished)
    return estimate_mean(
        np.array([compute_jackknife(metric, {k: c[mask] for k, c in s}) for s in seeds])
    )
