"""Contrastive objectives: maximise the similarity of an example's two views relative to negatives.

clip     (source, target)    Radford et al. 2021
simcse   (x, x)              Gao et al. 2021: dropout makes the views differ
moco     (x, x)              He et al. 2020: augmented, and against a queue

Under simcse and moco, training does not use the pairing of sources and targets.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from archlab.batch import IMAGE_TOKEN_ID
from archlab.data.cache import compute_digest
from archlab.data.keys import check_integer, check_value
from archlab.data.objectives.views import Augmentation, ContrastiveSplit
from archlab.data.ragged import RaggedArray
from archlab.data.split import Encoded, Split
from archlab.errors import InvalidInputError

LABEL_SAMPLE_SIZE = 20_000  # rows sampled to detect whether targets are labels


@dataclass(frozen=True, eq=False, kw_only=True)
class RankingSplit(Split):
    """Held-out pairs, scored by the rank of the correct candidate."""

    score: str
    probe_examples: int

    @property
    def metrics(self) -> tuple[str, ...]:
        score_metrics = (
            ["probe_accuracy"] if self.score == "probe" else ["recall1", "recall5", "recall10"]
        )
        return *score_metrics, "log_rank"

    def compute_scoring_digest(self) -> str:
        return compute_digest(super().compute_scoring_digest(), self.score)


@dataclass(frozen=True, kw_only=True)
class Contrastive(Augmentation):
    """Base of contrastive objectives. Fields up to `min_temperature` configure the model."""

    pooling: str
    projection: str
    keep_projection: bool
    temperature: float
    towers: int = 1
    min_temperature: float | None = None
    score: Literal["auto", "retrieval", "reverse-retrieval", "probe"] = "auto"
    probe_examples: int = 10_000

    running: ClassVar[bool] = False
    paired: ClassVar[bool] = False  # whether the second view is the target

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("objective.probe_examples", self.probe_examples, 2, 10**6)
        check_value("objective.towers", self.towers, self.paired or self.towers == 1, "1")

    def resolve_score(self, has_images: bool) -> str:
        encodes_targets = self.paired or not has_images
        if self.score == "auto":
            return "retrieval" if encodes_targets else "probe"
        if self.score != "probe" and not encodes_targets:
            raise InvalidInputError(
                f"objective.score={self.score} needs vectors of the targets, but only images are "
                "trained on. Use objective.score=probe, or objective=clip."
            )
        return self.score

    def check_targets(self, data: Encoded, score: str) -> None:
        """Raise if `score` does not suit the targets, which may be labels or texts."""
        sample = data.text.targets[:: len(data.target) // LABEL_SAMPLE_SIZE + 1].to_strings()
        row_count, distinct_count = len(sample), len(set(sample))
        summary = f"{row_count:,} rows have {distinct_count:,} different targets"
        if score == "reverse-retrieval" and not data.training and distinct_count < row_count / 2:
            raise InvalidInputError(
                f"objective.score={score} would repeat a few distinct queries: "
                f"{summary}. Use objective.score=retrieval."
            )
        if score == "probe" and data.training and not 2 <= distinct_count <= row_count / 2:
            raise InvalidInputError(
                f"A linear probe needs targets that name classes, but {summary}. Set "
                "data.target to a column of labels, or score by retrieval, which for images "
                "needs objective=clip."
            )
        is_inferred = self.score == "auto" and score == "retrieval" and not self.paired
        if is_inferred and data.training and distinct_count <= row_count / 10:
            raise InvalidInputError(
                f"In data.train, {summary}. If they are labels, set objective.score=probe. "
                "To train on them as texts, set objective.score=retrieval."
            )

    def examples(self, data: Encoded) -> Split:
        has_images = bool((data.source[:1].flatten() == IMAGE_TOKEN_ID).any())
        score, source, target = self.resolve_score(has_images), data.source, data.target
        self.check_targets(data, score)
        if not data.training:
            options = {"score": score, "probe_examples": self.probe_examples}
            return RankingSplit(data.tokenizer, source, target, data.text, False, True, **options)  # type: ignore[arg-type]
        keep_rows = self.paired or score == "probe"  # otherwise every text is an example
        if not self.paired:
            source = target = source if keep_rows else concatenate_ragged(source, target)
        return ContrastiveSplit(
            *(data.tokenizer, source, target, data.text if keep_rows else None),
            append_eos=False,
            generates=True,
            shift_windows=False,
            augmentation=self,
            is_image_view=(has_images, has_images and not self.paired),
        )


@dataclass(frozen=True, kw_only=True)
class Clip(Contrastive):
    paired: ClassVar[bool] = True


@dataclass(frozen=True, kw_only=True)
class SimCSE(Contrastive):
    pass


@dataclass(frozen=True, kw_only=True)
class MoCo(Contrastive):
    momentum: float
    queue: int

    def __post_init__(self) -> None:
        super().__post_init__()
        check_value("objective.momentum", self.momentum, 0 <= self.momentum < 1, "from 0 up to 1")
        check_integer("objective.queue", self.queue, 1, 2**20)


def concatenate_ragged(a: RaggedArray, b: RaggedArray) -> RaggedArray:
    values, starts = np.concatenate([a.values, b.values]), [a.starts, b.starts + len(a.values)]
    return RaggedArray(values, np.concatenate(starts), np.concatenate([a.lengths, b.lengths]))
